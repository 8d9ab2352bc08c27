"""Reading delimited files of census records or Criteo clicks, as one hashed id for each field.

The census income data is by Barry Becker and Ronny Kohavi (UCI Machine Learning Repository,
CC BY 4.0). The number of columns, or their names in a header row, tells the layouts apart.
"""

import array
import collections
import csv
import functools
import itertools
import math
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

_SEPARATORS = ",\t;|"
_MISSING = ("", "?", "na", "n/a", "#n/a", "nan", "null", "none")
_INCOMES = {"<=50k": 0, ">50k": 1}
_NUMBER = re.compile(r"[+-]?\d{1,30}([.,]\d+)?(e[+-]?\d\d?)?")
_THOUSANDS = re.compile(r".*[.,]\d{3}")
_HEXADECIMAL = re.compile(r"(?:0x)?[0-9a-f]{1,32}")
_SAMPLED_LINES = 100
_MOST_TITLE_CELLS = 3


class FormatError(Exception):
    """The message names the file, the line, what is wrong there and how to mend it."""


@dataclass(frozen=True)
class Layout:
    name: str
    #: In the order published. A file to predict for may lack the label.
    columns: tuple[str, ...]
    label: str
    integers: frozenset[str]
    is_hexadecimal: bool

    @functools.cached_property
    def fields(self) -> tuple[str, ...]:
        return tuple(each for each in self.columns if each != self.label)


CENSUS = Layout(
    "census",
    (
        *("age", "workclass", "fnlwgt", "education", "education-num", "marital-status"),
        *("occupation", "relationship", "race", "sex", "capital-gain", "capital-loss"),
        *("hours-per-week", "native-country", "income"),
    ),
    "income",
    frozenset(("age", "fnlwgt", "education-num", "capital-gain", "capital-loss", "hours-per-week")),
    is_hexadecimal=False,
)
CRITEO = Layout(
    "Criteo",
    ("label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))),
    "label",
    frozenset(f"I{n}" for n in range(1, 14)),
    is_hexadecimal=True,
)
_BY_WIDTH = {
    len(columns): (layout, columns)
    for layout in (CENSUS, CRITEO)
    for columns in (layout.columns, layout.fields)
}


@dataclass(frozen=True)
class Records:
    layout: Layout
    #: By record and field, each below the vocabulary's size.
    ids: torch.Tensor
    #: 0.0 or 1.0 for each record; None if the file has none.
    labels: torch.Tensor | None


def read(path: Path, vocabulary: int) -> Records:
    """All records of a file, which take 4 bytes of memory for each field."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            return _read(_text_lines(file), vocabulary)
    except OSError as error:
        raise FormatError(f"{path} cannot be read: {error.strerror}. Name a file") from None
    except FormatError as error:
        raise FormatError(f"{path}, {error}") from None


def _read(lines: Iterator[str], vocabulary: int) -> Records:
    sample = list(itertools.islice(lines, _SAMPLED_LINES))
    separator = max(_SEPARATORS, key="".join(sample).count)
    layout, columns, first_line = _find_columns(list(_rows(sample, separator)))
    places = [(name, columns.index(name)) for name in layout.fields]
    label_place = columns.index(layout.label) if layout.label in columns else None
    may_be_empty = layout is CRITEO and label_place is None

    @functools.lru_cache(1 << 18)
    def id_of(name: str, text: str) -> int:
        # Python's own hash() differs from one process to the next.
        return zlib.crc32(f"{name}={_category(layout, name, text)}".encode()) % vocabulary

    ids, labels = array.array("i"), array.array("f")
    for line, cells in _rows(itertools.chain(sample, lines), separator):
        is_empty_record = may_be_empty and len(cells) == len(columns) and not any(cells)
        is_skipped = (line < first_line or not any(cells)) and not is_empty_record
        if is_skipped or 1 < line < first_line:  # Below a title, an empty row is only padding.
            continue
        try:
            if is_empty_record:  # A wrong guess would shift every later prediction.
                raise ValueError(
                    "every field is empty. Delete it if it is a blank row, or write ? in a field "
                    "if it is a record"
                )
            if len(cells) < len(columns) or any(cells[len(columns) :]):
                raise ValueError(
                    f"{len(columns)} fields are needed, and it has {len(cells)}. Separate them by "
                    f"{separator!r}, even empty ones, and close any quote; or delete the line"
                )
            ids.extend([id_of(name, cells[place]) for name, place in places])
            if label_place is not None:
                labels.append(_label(cells[label_place]))
        except ValueError as error:
            raise FormatError(f"line {line}: {error}") from None
    if not ids:
        raise FormatError(f"line {first_line}: no record follows the header. Add some")
    return Records(
        layout,
        torch.frombuffer(ids, dtype=torch.int32).view(-1, len(places)),
        torch.frombuffer(labels, dtype=torch.float32) if labels else None,
    )


def _text_lines(file: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(file, 1):
        if "\ufffd" in line or "\0" in line:
            raise FormatError(
                f"line {number}: it is not UTF-8 text. Unpack the file, or save it as CSV in UTF-8"
            )
        yield unicodedata.normalize("NFKC", line)


def _rows(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """The line on which each row starts, and its cells in lower case."""
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            # The census's test file ends each row with a full stop.
            yield line, [cell.strip().strip("'").rstrip(".").lower() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise FormatError(f"line {line}: {error}. Close the quote that opens there") from None


def _find_columns(rows: list[tuple[int, list[str]]]) -> tuple[Layout, tuple[str, ...], int]:
    """The layout, the name of each column, and the line on which the records start."""
    rows = list(itertools.dropwhile(lambda row: _is_title(row[1]), rows))
    if not rows:
        raise FormatError(
            "line 1: no row has the fields of a record. Give one record a line, and separate "
            "its fields by commas, tabs, semicolons or bars"
        )
    line, first = rows[0]
    for layout in (CENSUS, CRITEO):
        names = _names(layout, first)
        if set(layout.fields) <= set(names):
            if twice := [name for name in layout.columns if names.count(name) > 1]:
                raise FormatError(f"line {line}: two columns are named {twice[0]}. Keep one")
            width = max(place for place, cell in enumerate(first, 1) if cell)
            return layout, tuple(names[:width]), line + 1

    width = _width([cells for _, cells in rows if any(cells)])
    if width not in _BY_WIDTH:
        raise FormatError(
            f"line {line}: rows have {width} fields, but the census has {len(CENSUS.columns)} and "
            f"Criteo {len(CRITEO.columns)}, or one fewer without the label. Give the published "
            "columns, or name them in a header row"
        )
    layout, columns = _BY_WIDTH[width]
    if not _is_header(first[:width]):
        return layout, columns, line
    for place, (found, wanted) in enumerate(zip(_names(layout, first), columns, strict=False), 1):
        if found and found != wanted:
            raise FormatError(
                f"line {line}: column {place} is {found}, where {wanted} is expected. Use these "
                f"names, in any order: {', '.join(layout.columns)}"
            )
    return layout, columns, line + 1


def _width(rows: list[list[str]]) -> int:
    """The number of columns, without those that separators at the rows' ends have added."""
    ((width, _),) = collections.Counter(map(len, rows)).most_common(1)
    rows = [cells for cells in rows if len(cells) == width]
    while width > 1 and not any(cells[width - 1] for cells in rows):
        # Criteo's last field may itself be empty.
        if width == len(CRITEO.fields) or (width == len(CRITEO.columns) and _has_clicks(rows)):
            break
        width -= 1
    return width


def _has_clicks(rows: list[list[str]]) -> bool:
    """Whether Criteo's labels come first, and so move its last integer to where C1 would be."""
    last_integers = [cells[len(CRITEO.integers)] for cells in rows]
    return all(_integer(cells[0]) in (0, 1) for cells in rows) or all(
        text in _MISSING or _integer(text) is not None for text in last_integers
    )


def _names(layout: Layout, cells: list[str]) -> list[str]:
    """The layout's name for each cell of a header, or "" if it has none."""

    def key(name: str) -> str:
        return re.sub(r"[\W_]", "", name.lower())

    known = dict.fromkeys(("label", "class", "target", "salary", "click"), layout.label)
    known |= {key(name): name for name in layout.columns}
    return [known.get(key(cell), "") for cell in cells]


def _is_title(cells: list[str]) -> bool:
    """Whether it is blank, or a few words that a spreadsheet may have padded with empty cells."""
    words = [cell for cell in cells if cell]
    if not words:
        return True
    is_value = words[0] in _MISSING or any(f.fullmatch(words[0]) for f in (_NUMBER, _HEXADECIMAL))
    return len(words) <= _MOST_TITLE_CELLS and not is_value


def _is_header(cells: list[str]) -> bool:
    """Whether it has names only, or the numbers by which pandas calls unnamed columns."""
    are_names = not any(each in _MISSING or _NUMBER.fullmatch(each) for each in cells)
    return are_names or cells == [str(n) for n in range(len(cells))]


def _category(layout: Layout, name: str, text: str) -> str | int:
    if text in _MISSING:
        return ""
    if name in layout.integers:
        if (number := _integer(text)) is None:
            raise ValueError(
                f"{name} is {text!r}, not a whole number. Write it in plain digits, or leave it "
                "empty; if the columns are in another order, name them in a header row"
            )
        return _bucket(number)
    if text in _INCOMES:
        raise ValueError(f"{name} is {text!r}, which is a label. Add the column that is missing")
    if not layout.is_hexadecimal:
        return text
    if not _HEXADECIMAL.fullmatch(text):
        raise ValueError(
            f"{name} is {text!r}, not hexadecimal. Correct it or leave it empty, and have a "
            "spreadsheet import the column as text"
        )
    return int(text, 16)


def _integer(text: str) -> int | None:
    """None also for the likes of 77.000, whose point could mark thousands or decimals."""
    if not _NUMBER.fullmatch(text) or _THOUSANDS.fullmatch(text):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() else None


def _bucket(number: int) -> int:
    """Buckets widen with the number, and need no statistics that files would have to share."""
    return int(math.copysign(math.ceil(math.log1p(abs(number)) ** 2), number))


def _label(text: str) -> int:
    label = _INCOMES.get(text.replace(" ", ""), _integer(text))
    if label is None or label not in (0, 1):
        raise ValueError(
            f"the label is {text!r}. Use 0 and 1, or <=50K and >50K; in a file without labels, "
            "leave the column out"
        )
    return label
