"""What was decided about the training files, and how every later file is read."""

import codecs
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Literal

from psrpc.data.values import EITHER, POINT
from psrpc.errors import InvalidArgumentError

# Saved models depend on hashing and scaling staying the same. Version 1 had no layout, weights or lists.
VERSION = 2
# Scaled values grow only logarithmically past this, so one wild value cannot wreck a model.
LINEAR_RANGE = 8.0

Format = Literal["libsvm", "libffm", "vw", "table"]
Task = Literal["binary", "multiclass", "regression", "implicit"]
Role = Literal[
    "label", "weight", "numeric", "categorical", "text", "date", "list", "vector", "ignored", "user", "item"
]
FORMATS: dict[str, Format] = {
    "libsvm": "libsvm", "libffm": "libffm", "vw": "vw", "csv": "table", "tsv": "table", "jsonl": "table",
    "parquet": "table",
}  # fmt: skip
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


def _encoding(name: str) -> str | None:
    with suppress(LookupError, TypeError, ValueError):
        "a".encode(name)  # Refuses codecs such as hex.
        return codecs.lookup(name).name.removesuffix("-sig")
    return None


def _mark(pattern: str, names: dict[str, str], typed: object) -> str | None:
    mark = names.get(str(typed).lower(), str(typed))
    return mark if re.fullmatch(pattern, mark) else None


# What each flag makes of its value, or None if it refuses it; and what it wants.
_FLAGS: dict[str, tuple[Callable[[Any], object], str]] = {
    "format": (lambda name: _mark("|".join(FORMATS), {}, str(name).lower()), f"one of {', '.join(FORMATS)}"),
    "encoding": (_encoding, "a text encoding, such as cp1252"),
    "header": (lambda value: value if isinstance(value, bool) else None, "True or False"),
    "delimiter": (partial(_mark, r"[^\r\n\da-zA-Z]{1,8}", _DELIMITER_NAMES), "a character, tab or space"),
    "quote": (partial(_mark, r"[!-/:-@\[-`{-~]?", {"none": ""}), "a quote mark or none"),
    "skip_bad_rows": (lambda n: n if type(n) is int and n >= 0 else None, "a whole number from 0"),
}


@dataclass(frozen=True)
class Reading:
    """How files are read: the flags of these names. None leaves it open, and a `quote` of "" is none."""

    format: str | None = None
    encoding: str | None = None
    header: bool | None = None
    delimiter: str | None = None
    quote: str | None = None
    skip_bad_rows: int = 0

    def __post_init__(self) -> None:
        for name, (parse, wanted) in _FLAGS.items():
            if (typed := getattr(self, name)) is not None:
                if (value := parse(typed)) is None or (name, value) == ("quote", self.delimiter):
                    raise InvalidArgumentError(f"--{name.replace('_', '-')} {typed!s:.60} is not {wanted}")
                object.__setattr__(self, name, value)


@dataclass(frozen=True)
class Scale:
    """Maps x to (x - center) / spread. With a `log_unit`, x first becomes sign(x) log(1 + |x| / log_unit)."""

    log_unit: float = 0.0
    center: float = 0.0
    spread: float = 1.0


@dataclass(frozen=True)
class Column:
    """One column of a table.

    Attributes:
        name: As in the header; the position, counted from 1, if there is none.
        reason: Why it has this role, where that may surprise.
        scale: For numbers and dates, and for categories whose size may also matter.
        ranges: Each unit of the scaled value is cut into this many ranges, each with a key of its own.
    """

    name: str
    role: Role
    reason: str = ""
    scale: Scale | None = None
    ranges: int = 0


@dataclass(frozen=True)
class Scaling:
    """How the values of a LIBSVM or libffm file are scaled.

    Attributes:
        counts: Values are word counts: take logarithms, then give each row length 1.
        spread: Divides every feature that is not in `keys`.
        keys: Features with a scale of their own, which is beside them in `scales`.
    """

    counts: bool = False
    spread: float = 1.0
    keys: tuple[int, ...] = ()
    scales: tuple[Scale, ...] = ()


@dataclass(frozen=True)
class Schema:
    """Everything needed to turn a file into examples, decided from the training files alone.

    Attributes:
        format: "table" covers delimited text, JSON Lines, Parquet and frames, which can stand in for each other.
        classes: As spelled in the training files; (negative, positive) if binary, empty for regression.
        class_shares: The fraction of the sampled rows in each class.
        label: The label column's name; None for formats with no columns, and for the implicit task.
        named: The columns have names, rather than only positions.
        partitions: Columns that exist only in folder names, and so are not read.
        ratings: Every example is exactly (user, item), both with value 1.
        label_mean: With `label_std`, `label_min` and `label_max`: of `Examples.labels` in the sample.
        estimated_rows: In all training files. Exact unless `sampled`.
        features_per_row: The mean number of keys in an example.
        row_norm: The root mean square length of a scaled example. Good learning rates vary inversely with it.
        layout: That of the first training file, as are `decimal_mark` and `date_order`. Later files are
            read in the same way, unless they show that they differ.
        reading: The flags of the present run, which override `layout`.
        skipped: Tells of the bad rows in the training files, if there are any.
    """

    format: Format
    task: Task
    classes: tuple[str, ...] = ()
    class_shares: tuple[float, ...] = ()
    label: str | None = None
    columns: tuple[Column, ...] = ()
    named: bool = False
    partitions: tuple[str, ...] = ()
    ratings: bool = False
    weighted: bool = False
    scaling: Scaling = Scaling()
    label_mean: float = 0.0
    label_std: float = 0.0
    label_min: float = 0.0
    label_max: float = 0.0
    estimated_rows: int = 0
    sampled: bool = False
    features_per_row: float = 0.0
    row_norm: float = 1.0
    weight_mean: float = 1.0
    layout: Reading = Reading()
    decimal_mark: int = POINT
    date_order: int = EITHER
    reading: Reading = Reading()
    skipped: str = ""

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def features(self) -> list[Column]:
        return [column for column in self.columns if column.role not in ("label", "weight", "ignored")]

    @property
    def has_sample(self) -> bool:
        """False while the training files are first opened, when the columns' roles are not yet known."""
        return self.estimated_rows > 0

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, allow_nan=False)

    @staticmethod
    def from_json(text: str | bytes) -> "Schema":
        try:
            fields: dict[str, Any] = json.loads(text)
            fields.update({k: tuple(v) for k, v in fields.items() if isinstance(v, list)})
            version = fields.pop("version")
            if version in (1, VERSION):
                scaling = fields["scaling"]
                scaling.update(
                    keys=tuple(scaling["keys"]), scales=tuple(Scale(**s) for s in scaling["scales"])
                )
                columns = tuple(
                    Column(**{**c, "scale": c["scale"] and Scale(**c["scale"])}) for c in fields["columns"]
                )
                fields.update(scaling=Scaling(**scaling), columns=columns)
                fields.update({name: Reading(**fields.get(name, {})) for name in ("layout", "reading")})
                return Schema(**fields)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise InvalidArgumentError(f"the feature settings are damaged ({error!r}); train again") from None
        raise InvalidArgumentError(
            f"the feature settings have version {version!r} and this psrpc reads up to {VERSION}; "
            "use the psrpc release that wrote them"
        )

    def describe(self) -> list[str]:
        """Say what was decided and which flag changes it. The lines hold users' text: print them as is."""
        kind = {"libsvm": "LIBSVM", "libffm": "libffm", "vw": "Vowpal Wabbit"}.get(self.format)
        kind = kind or f"{len(self.columns)} columns"
        if self.layout.quote == "" and self.layout.delimiter not in (" ", "::"):
            kind += " with quotes read as text"
        if self.columns and not self.named:
            kind += " with no header, named by position"
        rows = f"{'about ' if self.sampled else ''}{self.estimated_rows:,} rows"
        lines = [f"Data: {rows}, {kind}, {self.features_per_row:.0f} features a row"]
        if self.label is not None:
            guess = "a guess; " if any(c.role == "label" and c.reason for c in self.columns) else ""
            lines.append(f"Label: column {listing([self.label])} ({guess}change with --label)")
        if self.skipped:
            lines.append(f"Skipped: {self.skipped}")
        if self.weighted:
            names = [f"column {column.name}" for column in self.columns if column.role == "weight"]
            lines.append(f"Weights: {listing(names) or 'after the labels'}, mean {self.weight_mean:.4g}")
        if self.partitions:
            lines.append(f"Not read: {listing(self.partitions)} (only in folder names; write into the files)")
        lines.append(f"Task: {self._describe_task()}")
        return lines + (self._describe_columns() if self.columns else [f"Values: {self._describe_scaling()}"])

    def _describe_task(self) -> str:
        if self.task == "implicit":
            return "implicit, from pairs of a user and an item"
        if self.task == "regression":
            span = f"{self.label_min:g} to {self.label_max:g}, mean {self.label_mean:.4g}"
            return f"regression, labels {span}" + ("" if self.ratings else " (change with --task)")
        if self.task == "binary":
            share = f" ({100 * self.class_shares[1]:.3g}% of rows)" if self.class_shares else ""
            return f"binary, {self.classes[1]}{share} against {self.classes[0]} (change with --positive)"
        return f"{len(self.classes)} classes: {listing(self.classes)} (change with --task)"

    def _describe_columns(self) -> list[str]:
        headings = {
            "user": "User: {} (change with --categorical USER,ITEM)",
            "item": "Item: {}",
            "numeric": "Numeric, scaled: {} (change with --categorical or --ignore)",
            "categorical": "Categorical, hashed: {} (change with --numeric or --ignore)",
            "text": "Text, hashed word by word: {} (change with --categorical or --ignore)",
            "date": "Dates, as trend, month, weekday and hour: {} (change with --categorical or --ignore)",
            "list": "Lists, hashed element by element: {} (change with --ignore)",
            "vector": "Lists of numbers, scaled: {} (change with --categorical or --ignore)",
            "ignored": "Ignored: {}" + ("" if self.ratings else " (use with --categorical or --numeric)"),
        }
        lines = []
        for role, heading in headings.items():
            names = [c.name + (f" ({c.reason})" if c.reason else "") for c in self.columns if c.role == role]
            if names:
                lines.append(heading.format(listing(names, most=40)))
        return lines

    def _describe_scaling(self) -> str:
        if self.scaling.counts:
            return "word counts; logarithms are taken and each row is scaled to length 1"
        rest = "used as they are" if self.scaling.spread == 1 else f"divided by {self.scaling.spread:.4g}"
        if self.scaling.keys:
            return f"{len(self.scaling.keys):,} features are scaled one by one; any others are {rest}"
        return rest


def plain_name(name: str) -> str:
    """Column names match whatever their case, accents' encoding, spaces, hyphens and underscores."""
    return re.sub(r'[\s_\-"#]+', "", unicodedata.normalize("NFKC", name)).casefold()


def distinct_names(names: Sequence[str]) -> list[str]:
    """Give blank and repeated names a name of their own."""
    seen, result = Counter[str](), []
    for name in (" ".join(name.split()) or "unnamed" for name in names):
        seen[plain := plain_name(name)] += 1
        result.append(name if seen[plain] == 1 else f"{name} ({seen[plain]})")
    return result


def listing(names: Sequence[str], most: int = 20) -> str:
    """Join users' words for a message, cutting them short."""
    shown = [name if len(name) <= 60 else name[:57] + "..." for name in names[:most]]
    text = ", ".join(name if name.isprintable() else repr(name) for name in shown)
    return text + (f" and {len(names) - most:,} more" if len(names) > most else "")
