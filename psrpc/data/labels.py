"""Labels: choosing the task and the classes, and reading label cells."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from psrpc.data.cells import Cells
from psrpc.data.schema import Schema, Task, listing
from psrpc.data.sources import SAMPLE_BYTES
from psrpc.data.table import ABSENT, Table
from psrpc.data.values import MISSING
from psrpc.errors import InvalidArgumentError
from psrpc.kernels.jit import Array

MAX_CLASSES = 1000
# Whole-number labels with no more values than this are classes. The letters of the alphabet fit.
_FEW_CLASSES = 26
_QUANTITY = re.compile(r"rating|score|stars|count|price|amount|quantity|sales|(^|[\W_])(age|num)($|[\W_])")
# (negative, positive). A file may use another of these pairs than the training files did.
_PAIRS = [
    ("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("f", "t"),
    ("negative", "positive"), ("neg", "pos"), ("-", "+"),
]  # fmt: skip


def identify(words: Sequence[str]) -> list[int]:
    """Spellings of one label (1, +1, 1.0; Yes, yes) share an identity."""
    identities: list[int] = Cells.of(words).survey(as_label=True).categories.tolist()
    return identities


def _pair_holding(identities: set[int]) -> tuple[str, str] | None:
    return next((pair for pair in _PAIRS if identities <= set(identify(pair))), None)


@dataclass
class _Label:
    spelling: str
    number: float
    rows: int = 0


@dataclass
class SeenLabels:
    """The distinct labels met so far, up to just past MAX_CLASSES.

    Attributes:
        strays: How many rows may be bad.
        words: How many labels were not numbers.
        changes: How often a label differed from the one above it, which is rare in a sorted file.
    """

    strays: int = 1
    labels: dict[int, _Label] = field(default_factory=dict)
    rows: int = 0
    words: int = 0
    changes: int = 0

    def add(self, cells: Cells, place: int) -> set[int]:
        found = cells.survey(place, as_label=True)
        present = found.categories != MISSING
        self.rows += int(present.sum())
        self.words += int((present & np.isnan(found.numbers)).sum())
        self.changes += int(np.count_nonzero(np.diff(found.categories)))
        identities, firsts, counts = np.unique(found.categories, return_index=True, return_counts=True)
        for identity, row, count in zip(identities.tolist(), firsts.tolist(), counts.tolist(), strict=True):
            if identity not in self.labels and identity != MISSING and len(self.labels) <= MAX_CLASSES:
                spelling, number = cells.text(place, row), found.numbers[row]
                if "e" in spelling and abs(number) < 1e15:  # NumPy writes 1 as 1.000000000000000000e+00.
                    spelling = repr(float(number)).removesuffix(".0")
                self.labels[identity] = _Label(spelling, number)
            if identity in self.labels:
                self.labels[identity].rows += count
        return set(identities.tolist()) - {int(MISSING)}

    @property
    def numeric(self) -> bool:
        """A few words among numbers are faults, to be reported by line, rather than classes."""
        return self.words <= max(self.strays, self.rows // 1000) and self.rows > 3 * self.words

    def drop_stray(self) -> None:
        """A lone third label beside two common ones is a fault, to be reported by line, and not a class."""
        counts = sorted((label.rows, identity) for identity, label in self.labels.items())
        if len(counts) == 3 and counts[0][0] == 1 and counts[1][0] >= 5:
            del self.labels[counts[0][1]]

    def merge_synonyms(self, per_file: list[set[int]]) -> None:
        """If each training file has its own pair, such as 0/1 and -1/+1, count them all as the first's."""
        pairs = [identify(_pair_holding(identities) or ()) for identities in per_file if len(identities) == 2]
        if len(pairs) == len(per_file) and all(pairs):
            for kept, *synonyms in zip(*pairs, strict=True):
                self.labels[kept].rows += sum(self.labels.pop(other).rows for other in {*synonyms} - {kept})
            self.words = sum(label.rows for label in self.labels.values() if np.isnan(label.number))

    def may_lack_classes(self) -> bool:
        rarest = min((label.rows for label in self.labels.values()), default=0)
        in_order = self.changes < self.rows / 1000
        return len(self.labels) < 2 or (len(self.labels) > 2 and rarest < 5) or in_order


def choose_task(seen: SeenLabels, name: str | None) -> Task:
    labels = [label for label in seen.labels.values() if not (seen.numeric and np.isnan(label.number))]
    if len(labels) <= 2:
        return "binary"
    if not seen.numeric:
        return "multiclass"
    values = np.array([label.number for label in labels])
    if (
        (values % 1).any()
        or len(values) > min(MAX_CLASSES, seen.rows / 2)
        or _QUANTITY.search((name or "").lower())
    ):
        return "regression"
    numbered = values.min() in (0, 1) and np.ptp(values) == len(values) - 1
    balanced = min(label.rows for label in labels) > seen.rows / len(values) / 5
    return "multiclass" if len(values) <= _FEW_CLASSES or (numbered and balanced) else "regression"


def choose_classes(
    seen: SeenLabels, task: Task, given: Sequence[str], positive: str | None, schema: Schema
) -> tuple[str, ...]:
    """Order the classes. For a binary task the positive one is last."""
    name, sampled = schema.label, schema.sampled
    subject = f"the label column {name}" if name else "the label"
    other_column = ", or choose another column with --label" if name else ""
    # A repeated header must be reported, not learned.
    labels = [
        label for label in seen.labels.values() if label.spelling != name or label.rows > seen.rows / 100
    ]
    if seen.numeric:
        numbers = [label for label in labels if not np.isnan(label.number)]
        found = [label.spelling for label in sorted(numbers, key=lambda label: label.number)]
    elif task == "binary":
        found = [x.spelling for x in sorted(labels, key=lambda x: (-x.rows, x.spelling.casefold()))]
    else:
        found = sorted((label.spelling for label in labels), key=str.casefold)
    classes = list(given or found)
    if len(set(identify(classes)) - {int(MISSING)}) < len(classes):
        raise InvalidArgumentError(f"--classes {listing(classes)} has a blank or a repeat; name each once")
    if len(classes) > MAX_CLASSES:
        raise InvalidArgumentError(
            f"{subject} has more than {MAX_CLASSES:,} values, the limit for classes; "
            f"give --task regression if they are quantities{other_column}"
        )
    pair = _pair_holding(set(identify(classes)))
    if len(classes) == 1 and sampled and pair and not given:
        classes += [word for word in pair if identify([word]) != identify(classes)]
    if len(classes) < 2:
        raise InvalidArgumentError(
            f"{subject} is always {listing(classes)}{' in the rows sampled' if sampled else ''}, and "
            f"training needs two classes; add rows of another and name both with --classes{other_column}"
        )
    if task == "binary" and len(classes) > 2:
        raise InvalidArgumentError(
            f"a binary task needs two classes, but {subject} has {len(classes)}: {listing(classes)}; "
            f"mend the labels or drop --task and --positive{other_column}"
        )
    if task == "binary" and (positive is not None or (pair and not given)):
        [last] = identify([positive if positive is not None else pair[1] if pair else ""])
        if last not in identify(classes):
            raise InvalidArgumentError(f"--positive {positive} is not one of the classes {listing(classes)}")
        classes.sort(key=lambda word: identify([word]) == [last])
    return tuple(classes)


class LabelReader:
    """Turns one table's label cells into `Examples.labels`."""

    def __init__(self, table: Table, schema: Schema) -> None:
        self._table, self._schema, self._classes = table, schema, identify(schema.classes)
        self.place, self._may_respell = table.place(schema, "label"), schema.task == "binary"
        if self.place == ABSENT:
            raise InvalidArgumentError(
                f"{table.name} lacks the label column {schema.label}; only predicting can do without it"
            )

    def _respell(self, cells: Cells) -> None:
        """Switch to another pair of synonyms, if the table uses it throughout and so has no third class."""
        ours, seen, self._may_respell = self._classes, SeenLabels(), False
        if pair := _pair_holding(set(ours)):
            for block in [cells, *self._table.sample(SAMPLE_BYTES)[0]]:
                seen.add(block, self.place)
            if theirs := _pair_holding(set(seen.labels)):
                self._classes = identify(theirs if identify(pair) == ours else theirs[::-1])

    def __call__(self, cells: Cells, faults: dict[int, str]) -> Array:
        """Adds to `faults` what is wrong with each label."""
        found = cells.survey(self.place, as_label=True)
        if self._schema.task == "regression":
            labels = np.where(np.abs(found.numbers) < 1e30, found.numbers, np.nan)
        else:
            classes = np.array(self._classes, np.uint64)
            order = classes.argsort()
            at = order[classes.searchsorted(found.categories, sorter=order) % len(classes)]
            labels = np.where(classes[at] == found.categories, at, np.nan)
        bad = np.isnan(labels).nonzero()[0]
        if self._may_respell and (found.categories[bad] != MISSING).any():
            self._respell(cells)
            return self(cells, faults)
        for row in bad.tolist():
            faults[row] = self._fault(cells.text(self.place, row), found.categories[row], found.numbers[row])
        return labels.astype(np.float32)

    def _fault(self, text: str, identity: int, number: float) -> str:
        schema = self._schema
        if identity == MISSING:
            other = f", or choose another column than {schema.label} with --label" if schema.label else ""
            weights = ", or give --weight label if rows begin with label:weight" * (schema.format == "libsvm")
            return f"the row has no label; fill it in or delete the row{other}{weights}"
        if np.isinf(number):
            return f"the label {text!r} could have a decimal mark or a thousands mark; save it with neither"
        if schema.task == "regression":
            return f"the label {text[:60]!r} is not a number below 1e30; mend or delete the row"
        return (
            f"the label {text[:60]!r} is not among the training classes ({listing(schema.classes)}); "
            "mend the row, name every class with --classes, or give --task regression"
        )


def read_weights(cells: Cells, place: int, faults: dict[int, str]) -> Array:
    if place == ABSENT:
        return np.ones(len(cells), np.float32)
    found = cells.survey(place, as_label=True)
    weights = np.where((found.categories == MISSING) & bool(cells.sparse), 1, found.numbers)
    good = (weights >= 0) & (weights < 1e30)
    for row in np.flatnonzero(~good).tolist():
        weight = repr(cells.text(place, row)[:60])
        faults.setdefault(row, f"the weight {weight} is not a number from 0 to 1e30; mend or delete the row")
    return np.where(good, weights, 0).astype(np.float32)
