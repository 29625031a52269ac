"""Turns the rows of one table, in CSV or JSON Lines, into a model's inputs."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final

import msgspec

from batchyard.errors import SetupError
from batchyard.tools.columns import Cells, ColumnSelection, ModelInputs, select_columns
from batchyard.tools.tables import CsvTable

EMPTY: Final = object()
"""Stands for the input of a blank line or an empty cell, which keeps its place and is not sent."""

_raw_fields = msgspec.json.Decoder(dict[str, msgspec.Raw])


def is_whole_body(value: object) -> bool:
    """Return whether a value is a complete request body, with the inputs under the key "inputs"."""
    return isinstance(value, dict) and value.keys() - {"parameters", "stream"} == {"inputs"}


class RowReader:
    """Chooses one file's columns from its first rows, and then reads each row's input from them.

    A row's input is a value, or EMPTY, or the SetupError that fails only that row. If no columns can be
    chosen, SetupError is raised.
    """

    def __init__(self, model: ModelInputs, asked: Sequence[str], notify: Callable[[str], None]) -> None:
        self.model, self._asked, self._notify = model, asked, notify
        self.expected_names = [*asked, *",".join(asked).split(",")] if asked else model.expected_names
        self._selection: ColumnSelection | None = None
        self._has_plain_inputs = False

    def from_csv(self, table: CsvTable, name: str) -> Iterator[tuple[int, dict[str, str], object]]:
        """Yield each row's line number, its cells and its input."""
        rows = table.rows()
        if not (first := next(rows, None)):
            return
        if table.has_title:
            self._notify(f"{name}: line {table.header_line} is the header, and the lines above are skipped")
        blank = dict.fromkeys(table.columns, "")
        sample = [
            blank | dict(zip(table.columns, cells, strict=False)) for cells in table.sample or [first.cells]
        ]
        selection = self._select(sample, name, table.separator[0])
        has_gaps = False
        for row in itertools.chain([first], rows):
            if row.follows_gap and not has_gaps:
                has_gaps = True
                self._notify(f"{name}: empty rows get no line in the output, as above line {row.line}")
            cells = dict(zip(table.columns, row.cells, strict=False))
            yield row.line, blank | cells, SetupError(row.fault) if row.fault else _input(selection, cells)

    def from_json(self, line: str, name: str) -> tuple[dict[str, msgspec.Raw], object] | None:
        """Return a line's cells and its input, or None if the line is not a row but an input as it stands."""
        try:
            fields: Any = msgspec.json.decode(line)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return None
        if not isinstance(fields, dict):
            if self._asked:
                return {}, SetupError("--column needs each line to be a JSON object")
            self._has_plain_inputs = True
            return None
        is_input = is_whole_body(fields) or (not self._selection and self.model.takes_whole(fields))
        if is_input and not self._asked:
            self._has_plain_inputs = True
            return None
        cells = _raw_fields.decode(line)  # Decoding a number and encoding it again could change it.
        if {"inputs", "parameters"} <= fields.keys():
            return cells, SetupError('a row with other columns cannot have "parameters": use --parameters')
        try:
            selection = self._selection or self._select([fields], name, None)
        except SetupError as error:
            if not self._has_plain_inputs:
                raise
            return cells, SetupError(str(error).removeprefix(f"{name}: "))
        pair = [str(each.key) for each in self.model.pair]
        if pair and not self._asked and fields.keys() >= set(pair):  # Pairs may be mixed with single texts.
            selection = ColumnSelection(pair, pair)
        return cells, _input(selection, fields)

    def _select(self, sample: Sequence[Cells], name: str, separator: str | None) -> ColumnSelection:
        try:
            selection = select_columns(self.model, self._asked, sample, separator=separator)
        except SetupError as error:
            raise SetupError(f"{name}: {error}") from None
        expected = {each.casefold() for each in self.expected_names}
        if not (self._asked or all(each.casefold() in expected for each in selection.columns)):
            self._notify(f"{name}: the model gets {', '.join(map(repr, selection.columns))}")
        if not self._has_plain_inputs:
            self._selection = selection
        return selection


def _input(selection: ColumnSelection, cells: Cells) -> object:
    try:
        value = selection.input_of(cells)
    except SetupError as error:
        return error
    return EMPTY if value is None else value
