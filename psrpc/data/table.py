"""What every format provides, and matching a file's columns to the training files'."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from psrpc.data.cells import Cells
from psrpc.data.files import CHUNK_BYTES, Split
from psrpc.data.schema import Reading, Role, Schema, distinct_names, listing, plain_name
from psrpc.data.values import COMMA, DAY_FIRST, EITHER, MONTH_FIRST, POINT
from psrpc.errors import InvalidArgumentError
from psrpc.kernels.jit import Array

ABSENT = -1
MAX_COLUMNS = 20_000


class Table:
    """The rows of a file, a stream or a frame.

    Attributes:
        name: What errors call it: a file's path.
        names: One per column, or None if there is no header.
        filled: `width`, less any columns at the right that are empty in the first rows.
        nested: "list" for the columns that hold lists, and "ignored" for those that hold records.
            None if each row may differ.
        nulls: The columns with no type, which can pass for any.
        places: For each of the schema's columns, its position here, or ABSENT.
        wanted: The role of each position that is read.
        mark: The decimal mark. `order` is that of day and month.
    """

    name: str
    names: Sequence[str] | None = None
    width = filled = 0
    is_stream = False
    nested: Mapping[int, Role] | None = {}
    nulls: Sequence[int] = ()
    layout = Reading()
    places: Sequence[int] = ()
    wanted: Mapping[int, Role] = {}
    mark, order = POINT, EITHER

    def splits(self, target_bytes: int) -> list[Split]:
        """Cut the file into pieces of about this size. Each row is in exactly one."""
        raise NotImplementedError

    def read(self, split: Split | None = None) -> Iterator[Cells]:
        """Yield the rows of a split, or all of them."""
        raise NotImplementedError

    def first_rows(self) -> list[Cells]:
        return list(islice(self.read(), 1))

    def sample(self, budget_bytes: int) -> tuple[list[Cells], float]:
        """Return rows from across the table, and its number of rows divided by theirs.

        Exactly 1 means that these are all. This default cannot tell, and so says "a few more".
        """
        return self.first_rows(), 1.001

    def locate(self, row: int) -> str:
        return f"{self.name}, row {row}"

    def place(self, schema: Schema, role: Role) -> int:
        return next((at for at, c in zip(self.places, schema.columns, strict=True) if c.role == role), ABSENT)

    def match(self, schema: Schema) -> None:
        """Prepare to be read as `schema` says."""
        self.places = self._find_places(schema)
        pairs = zip(self.places, schema.columns, strict=True)
        used = {at: column for at, column in pairs if at != ABSENT and column.role != "ignored"}
        self.wanted = {at: column.role for at, column in used.items()}
        for at, column in used.items():
            expected = "list" if column.role in ("list", "vector") else None
            if (
                self.filled
                and self.nested is not None
                and self.nested.get(at) != expected
                and at not in self.nulls
            ):
                held = {None: "single values", "list": "lists", "ignored": "records"}[self.nested.get(at)]
                raise InvalidArgumentError(
                    f"{self.name}: column {column.name} holds {held}, so it cannot be read as {column.role}; give "
                    "lists in Parquet or JSON Lines and flatten records, or name the column in --ignore when training"
                )
        self.order = schema.date_order
        if delimiter := self.layout.delimiter:
            # Where semicolons separate cells, commas are as likely as points.
            usual = EITHER if delimiter == ";" else POINT
            usual = schema.decimal_mark if delimiter == schema.layout.delimiter else usual
            self.mark, self.order = self._spelling(usual, schema)
        elif not schema.has_sample or "date" in self.wanted.values():
            _, self.order = self._spelling(POINT, schema)

    def _find_places(self, schema: Schema) -> list[int]:
        columns, count = schema.columns, len(schema.columns)
        if self.names is not None and schema.named:
            places = {plain_name(name): i for i, name in enumerate(distinct_names(self.names))}
            if lost := [c.name for c in schema.features if plain_name(c.name) not in places]:
                raise InvalidArgumentError(
                    f"{self.name} lacks the training columns {listing(lost)}; its own are {listing(self.names)}. "
                    "Add or rename them, or name them in --ignore or --label; or give --no-header if that is a row"
                )
            return [places.get(plain_name(column.name), ABSENT) for column in columns]
        if self.filled <= count <= self.width:
            return list(range(count))
        optional = ["label", "weight", "ignored"][: 3 if schema.ratings else 2]
        choices = [[i for i, c in enumerate(columns) if c.role not in optional[:n]] for n in (1, 2, 3)]
        if schema.ratings and columns[-1].role == "ignored":
            choices.insert(0, list(range(count - 1)))  # Ratings with no timestamp.
        # Three cells between `::` are a rating with no time, not a time with no rating.
        is_triple = not schema.ratings and (self.layout.delimiter, self.width) == ("::", 3)
        for kept in choices:
            if len(kept) == self.width and not is_triple:
                return [kept.index(i) if i in kept else ABSENT for i in range(count)]
        raise InvalidArgumentError(
            f"{self.name} has {self.width} columns and the training files {count}; without a header on both, "
            "give the same columns in the same order (the label may be left out), or give --delimiter"
        )

    def _spelling(self, usual_mark: int, schema: Schema) -> tuple[int, int]:
        """Take the decimal mark and the order of dates from cells that read only one way."""
        numbers = dates = list(self.wanted)
        if schema.has_sample:  # A list of answers such as 1,2 is no evidence.
            dates = [at for at in dates if self.wanted[at] == "date"]
            quantities = [at for at in numbers if self.wanted[at] in ("numeric", "label", "weight")]
            numbers = quantities if schema.layout.delimiter else numbers
        count = partial(_count_spellings, numbers, dates)
        votes = sum(map(count, self.first_rows()), np.zeros((2, 4), np.int64))
        if any(both and not (one or other) for one, other, both, _ in votes):
            votes += sum(map(count, self.sample(CHUNK_BYTES)[0]))
        (points, commas, _, thousands), (day_first, month_first, _, _) = votes
        usual_mark = EITHER if thousands >= 10 and not points else usual_mark
        order = EITHER if day_first and month_first else DAY_FIRST if day_first else MONTH_FIRST
        mark = usual_mark if bool(points) == bool(commas) else POINT if points else COMMA
        return mark, order if day_first or month_first else self.order


def _count_spellings(numbers: list[int], dates: list[int], cells: Cells) -> Array:
    """For these columns of numbers, then of dates: how many cells read only one way, only the other, and both ways.

    A fourth count is of cells like 1.234 among whole numbers, where the point may mark thousands.
    """
    one, other = replace(cells, mark=POINT, order=DAY_FIRST), replace(cells, mark=COMMA, order=MONTH_FIRST)
    as_numbers = one.survey(numbers).numbers, other.survey(numbers).numbers
    votes = []
    for a, b in as_numbers, (one.survey(dates).dates, other.survey(dates).dates):
        has_a, has_b = ~np.isnan(a), ~np.isnan(b)
        dotted, whole = (abs(a) < abs(b)).sum(axis=0), ((a == b) & (a != 0)).sum(axis=0)
        ways = has_a & ~has_b, has_b & ~has_a, has_a & has_b & (a != b), np.minimum(dotted, whole)
        votes.append([way.sum() for way in ways])
    return np.array(votes)
