"""Reads CSV and TSV files as spreadsheets and pandas save them, one row at a time.

The first lines of a file decide its layout: the separator, and which line is the header. A row that does not
fit the layout fails alone. Damage that hides where the next row starts ends the reading.
"""

import csv
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from batchyard.errors import SetupError

SAMPLE_LINES = 100
"""How many lines at the start of a file decide its layout."""
MAX_CELL_CHARACTERS = 2**26
"""The longest cell, which is as long as a request may be. It bounds the memory that an open quote takes."""
MAX_TITLE_ROWS = 5
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)

_SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\r?\n?', re.IGNORECASE)
_NOT_UTF_8 = re.compile("[\0\udc80-\udcff]")
_QUOTING = "a cell that starts with a quote must end with one, and a quote inside it must be doubled"
_HEADING = re.compile(r"(\w[\w.-]*( \w+)?|[^\W\d].{0,40})?")


class TableRow(NamedTuple):
    line: int
    """The number of the line on which the row starts."""
    cells: list[str]
    fault: str | None = None
    """Why the cells cannot be trusted, if the row is damaged."""
    follows_gap: bool = False
    """Whether the row above it is empty."""


class _Layout(NamedTuple):
    separator: str
    """One character, and then a space if the file has spaces after its separators."""
    header: TableRow | None
    width: int
    """How many cells most rows have."""
    merit: tuple[bool, bool, bool, int]
    """Whether the header has an expected name, and several columns; whether all rows fit it; how many do."""


class CsvTable:
    """A table's header, a sample of its first rows, and a single pass over all of them."""

    def __init__(
        self, lines: Iterable[str], name: str, separator: str, expected: Collection[str], *, has_header: bool
    ) -> None:
        """`separator` wins a tie with the others. `expected` has column names that help to find the header.

        The lines keep their endings, and have a surrogate for each byte that was not UTF-8.
        """
        csv.field_size_limit(MAX_CELL_CHARACTERS)
        self._name, rest = name, _checked_lines(lines, name)
        start, candidates = list(itertools.islice(rest, SAMPLE_LINES)), separator + _SEPARATORS
        if start and (declared := _SEPARATOR_LINE.fullmatch(start[0])):
            start[0], candidates = "\n", declared[1]
        names = {each.casefold() for each in expected}
        layouts = (_find_layout(start, each, names, has_header) for each in dict.fromkeys(candidates))
        self.separator, header, self._width, _ = max(layouts, key=lambda layout: layout.merit)
        self.header_line = header.line if header else 0
        self.has_title = self.header_line > next((row.line for row in _sample(start, self.separator)), 0)
        self._header = header.cells if header else [str(n + 1) for n in range(self._width)]
        rows = [row for row in _sample(start, self.separator) if row.line > self.header_line]
        self.sample = [row.cells for row in rows]
        # Spreadsheets end each line with separators for columns that were once used.
        self.columns = _unique_names(self._header[: max(map(_filled_length, [self._header, *self.sample]))])
        self._lines = itertools.chain(start, rest)

    def rows(self) -> Iterator[TableRow]:
        """Yield the rows under the header, except empty ones. A short row is not padded."""
        width = len(self.columns)
        for row in _parse(self._lines, self.separator, self._name):
            # Files that were joined repeat their header.
            is_header = self.header_line and width > 1 and row.cells == self._header
            if row.line <= self.header_line or is_header:
                continue
            cells, fault = row.cells, row.fault
            if len(cells) > width and (len(cells) != self._width or any(map(str.strip, cells[width:]))):
                fault = (
                    f"the row has {len(cells)} cells, but the table has {width}: "
                    f"put quotes around a cell that holds {self.separator[0]!r}"
                )
            yield row._replace(cells=cells[:width], fault=fault)


def looks_like_table(text: str) -> bool:
    """Return whether a text is a header, perhaps under a title, and then only rows of the same width."""
    lines = text.splitlines(keepends=True)[:SAMPLE_LINES]
    for separator in _SEPARATORS:
        sample = [row.cells for row in _sample(lines, separator)]
        top = next((at for at, row in enumerate(sample[:MAX_TITLE_ROWS]) if _filled_length(row) > 1), 0)
        header, *rows = sample[top:] or [[]]
        is_header = len(header) > 1 and all(header[1:]) and all(map(_HEADING.fullmatch, header))
        if is_header and {len(row) for row in rows} == {len(header)}:
            return True
    return False


def heads_numbers(rows: Sequence[Sequence[str]]) -> bool:
    """Return whether the first row looks like a header: it has no number, and a word above only numbers."""
    first, *others = ([cell.strip() for cell in row] for row in rows)
    if not others or any(map(NUMBER.fullmatch, first)):
        return False
    columns = zip(first, *others, strict=False)
    return any(top and all(map(NUMBER.fullmatch, below)) for top, *below in columns)


def _checked_lines(lines: Iterable[str], name: str) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if _NOT_UTF_8.search(line):
            cause = "this has NUL bytes, as UTF-16 does" if "\0" in line else "this is not UTF-8 text"
            raise SetupError(f'{name}:{number}: {cause}: save the file as UTF-8, or in Excel as "CSV UTF-8"')
        yield line.removeprefix("\ufeff")  # Files that were joined have a byte order mark in each part.


def _parse(lines: Iterable[str], separator: str, name: str) -> Iterator[TableRow]:
    """Yield the rows that are not empty. A lone `""` is a row, since pandas writes an empty cell so."""
    reader = csv.reader(lines, delimiter=separator[0], skipinitialspace=len(separator) > 1, strict=True)
    follows_gap = False
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if reader.line_num > line:
                raise SetupError(f"{name}:{line}: a quote is not closed: {_QUOTING}") from None
            row = TableRow(line, [], _QUOTING, follows_gap)
        else:
            row = TableRow(line, cells, None, follows_gap)
        follows_gap = not (row.fault or row.cells == [""] or any(map(str.strip, row.cells)))
        if not follows_gap:
            yield row


def _sample(lines: Sequence[str], separator: str) -> Iterator[TableRow]:
    """Yield the sound rows of a file's first lines, which may end in the middle of a cell."""
    try:
        yield from (row for row in _parse(lines, separator, "") if not row.fault)
    except SetupError:
        return


def _find_layout(lines: Sequence[str], separator: str, expected: set[str], has_header: bool) -> _Layout:
    """Return the layout that the lines have if this is their separator."""
    if not (rows := list(_sample(lines, separator))):
        return _Layout(separator, None, 0, (False, False, False, 0))
    width = max(statistics.multimode(len(row.cells) for row in rows))
    header = _find_header(rows, expected) if has_header else rows[0]
    if header.cells[1:] and all(cell.startswith(" ") for cell in header.cells[1:]) and len(separator) == 1:
        return _find_layout(lines, f"{separator} ", expected, has_header)
    length = len(header.cells) if has_header else width
    fitting = sum(len(row.cells) == length for row in rows if row.line >= header.line)
    merit = has_header and _has_name(header, expected), length > 1, fitting == len(rows) > 1, fitting
    return _Layout(separator, header if has_header else None, width, merit)


def _find_header(rows: Sequence[TableRow], expected: set[str]) -> TableRow:
    """Return the first row that is as wide as the table, unless one near it has an expected name."""
    lengths = [_filled_length(row.cells) for row in rows]
    usual = max(statistics.median_low(lengths), min(max(lengths), 2))
    first = next(at for at, length in enumerate(lengths) if length >= usual)
    if statistics.median_high(len(row.cells) for row in rows) == 1:
        first = 0  # The table has one column, and some of its cells hold a separator.
    for at, row in enumerate(rows[: max(first, MAX_TITLE_ROWS) + 1]):
        is_set_apart = row.follows_gap and not any(each.follows_gap for each in rows[at + 1 : at + 2])
        is_full = lengths[at] >= usual and not any(map(NUMBER.fullmatch, row.cells))
        is_one_column = max(lengths[: at + 1]) == 1
        is_placed = at <= first or is_one_column or (is_set_apart and is_full)
        if _has_name(row, expected) and (is_placed or heads_numbers([each.cells for each in rows[at:]])):
            return row
    return rows[first]


def _has_name(row: TableRow, expected: set[str]) -> bool:
    return any(cell.strip().casefold() in expected for cell in row.cells)


def _filled_length(cells: Sequence[str]) -> int:
    """Return the number of cells up to the last one that is not empty."""
    return max((at for at, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _unique_names(headings: Sequence[str]) -> list[str]:
    """Name each column by its heading. A heading that is repeated gets the column's number: `text#2`."""
    names = [each.strip() for each in headings]
    counts = Counter(names)
    numbered = [name if counts[name] == 1 else f"{name}#{at}" for at, name in enumerate(names, 1)]
    return numbered if numbered == names else _unique_names(numbered)  # `text#2` may have been a heading.
