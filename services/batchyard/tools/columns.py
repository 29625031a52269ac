"""Decides which columns of a table a model gets, and turns a row's cells into the model's input."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from batchyard.errors import SetupError, list_names
from batchyard.messages import TABULAR, TENSOR, DeclaredTensor
from batchyard.tasks import catalog
from batchyard.tasks.descriptor import FormField, Task
from batchyard.tools.tables import MAX_TITLE_ROWS, NUMBER, heads_numbers

Cells = Mapping[str, Any]
"""One row by its columns' names. A CSV file's values are all strings."""

_USUAL_NAMES = ("text", "inputs")
_IDENTIFIER = re.compile(r"(?i:|#\d+|unnamed: \d+|index|u?u?id|.*[ _-]id)|.*[a-z]I[Dd]")
"""Matches the name of an index or a key, which is never chosen unless `--column` names it."""
_MISSING = {"", "na", "n/a", "#n/a", "nan", "<na>", "null", "none"}
_BOOLEANS = {"true": True, "false": False}
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_FORMATTED_NUMBER = re.compile(r"[-+]?\d+([,.]\d+)+([eE][-+]?\d+)?")
_VARIABLE_NAME = re.compile(r"[a-z]\w*")
_FEW_WORDS = re.compile(r"[^\W\d][\w()/-]*( [\w()/-]+){0,2}")
_NAME_EACH = "name each with --column, in that order"
_MAX_LISTED = 30


@dataclass(frozen=True)
class ModelInputs:
    """What is known of the inputs that a model takes."""

    task_name: str | None = None
    tensors: Sequence[DeclaredTensor] = ()
    """The inputs that the model declares, without the dimension of the rows."""
    is_custom: bool = True

    @property
    def task(self) -> Task | None:
        """The built-in task. A custom model may declare one too, but it decides for itself what it takes."""
        return None if self.is_custom else catalog.find(self.task_name)

    @property
    def takes_numbers(self) -> bool:
        return any(each.datatype != "BYTES" for each in self.tensors)

    @property
    def columns(self) -> list[str]:
        """The names of the model's own columns, if each of its inputs is one named value."""
        is_named = self.task_name == TABULAR or self.takes_numbers
        is_named &= not any(each.shape for each in self.tensors)
        return [each.name for each in self.tensors] if is_named else []

    @property
    def width(self) -> int | None:
        """The length of a row, if the model takes one list of numbers. -1 means any length."""
        is_list = self.takes_numbers and [len(each.shape) for each in self.tensors] == [1]
        return self.tensors[0].shape[0] if is_list else None

    @property
    def pair(self) -> tuple[FormField, ...]:
        """The fields of the object that the task takes, such as a question and its context, if it has one."""
        kinds = self.task.inputs if self.task else ()
        return next((kind.fields for kind in kinds if kind.fields[0].key), ())

    @property
    def takes_one_value(self) -> bool:
        if self.task and self.task.inputs:
            return any(kind.fields[0].key is None for kind in self.task.inputs)
        return not (self.columns or self.width)

    @property
    def expected_names(self) -> list[str]:
        return [*_USUAL_NAMES, *self.columns, *(str(each.key) for each in self.pair)]

    def takes_whole(self, fields: Collection[str]) -> bool:
        """Return whether a JSON object with these fields is an input as it stands, and not a table's row."""
        if self.task is None or self.task_name == TENSOR:
            return True
        if self.task_name == TABULAR:  # A pipeline that takes any object shows one column with no name.
            return self.width == 1
        return set(fields) == {each.key for each in self.pair}


@dataclass(frozen=True)
class ColumnSelection:
    """The columns that make a model's input, and the form that they take."""

    columns: Sequence[str]
    keys: Sequence[str] | None = None
    """The key under which each column is sent, if the input is an object."""
    is_list: bool = False
    numeric: Collection[str] = field(default_factory=frozenset)
    """The columns whose text is read as a number."""
    listed: Collection[str] = field(default_factory=frozenset)
    """The columns that the model takes as a list of texts, so that a lone text is put in one."""
    allows_missing: bool = False
    """Whether an empty cell is sent as null. Otherwise it leaves the row with no input."""
    has_decimal_commas: bool = False

    def input_of(self, cells: Cells) -> object:
        """Return a row's input, or None if its cell is empty. Raises SetupError if it cannot be read."""
        if lacking := [name for name in self.columns if name not in cells]:
            raise SetupError(f"the row has no {_listed(lacking)}")
        if not self.allows_missing and any(is_empty(cells[name]) for name in self.columns):
            return None
        values = [self._value(name, cells[name]) for name in self.columns]
        if self.keys:
            return dict(zip(self.keys, values, strict=True))
        return values if self.is_list else values[0]

    def _value(self, name: str, cell: object) -> object:
        if is_empty(cell):
            return None
        if isinstance(cell, str) and name in self.numeric:
            return _read_number(cell, name, self.has_decimal_commas)
        return [cell] if isinstance(cell, str) and name in self.listed else cell


def select_columns(
    model: ModelInputs, asked: Sequence[str], sample: Sequence[Cells], *, separator: str | None = None
) -> ColumnSelection:
    """Choose the columns for a model: those that `--column` asks for, or else the only ones that fit.

    `sample` has the first rows, each with every column. `separator` is None for JSON Lines, whose values
    already have types. Raises SetupError, with the choices, if the columns are ambiguous.
    """
    names = list(sample[0])
    chosen = _find_asked(asked, names) if asked else _choose(model, sample, has_header=bool(separator))
    numeric, decimal_commas = set[str](), False
    if separator and model.takes_numbers:
        texts = {each.name for each in model.tensors if each.datatype == "BYTES"}
        keys = _model_keys(model, chosen) if model.columns else chosen
        numeric = {name for name, key in zip(chosen, keys, strict=True) if key not in texts}
        decimal_commas = separator != "," and any(
            _DECIMAL_COMMA.fullmatch(cell) and not _THOUSANDS.fullmatch(cell)
            for cell in (row[name].strip() for row in sample for name in numeric)
        )
    if model.columns or model.width:
        is_list = not model.columns and not (model.width == 1 and len(chosen) > 1)
        if is_list and model.width not in (-1, len(chosen)):
            _refuse(f"the model takes {model.width} columns, and --column names {len(chosen)}", names)
        return ColumnSelection(
            chosen,
            None if is_list else _model_keys(model, chosen),
            is_list,
            numeric,
            allows_missing=model.task_name == TABULAR,
            has_decimal_commas=decimal_commas,
        )
    if len(chosen) == 1 and model.takes_one_value:
        return ColumnSelection(chosen)
    if not (model.task and model.task.inputs):
        return ColumnSelection(chosen, chosen, numeric=numeric, allows_missing=True)
    if len(chosen) != len(model.pair):
        _refuse(_what_it_takes(model), names)
    pair = {str(each.key): each for each in model.pair}
    keys = chosen if set(chosen) == pair.keys() else list(pair)
    listed = {name for name, key in zip(chosen, keys, strict=True) if pair[key].control == "lines"}
    return ColumnSelection(chosen, keys, listed=listed)


def is_empty(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _find_asked(asked: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return the columns that the `--column` options name. One option may list several, with commas."""
    found = []
    for option in asked:
        for wanted in [option] if _matches(option, names) else option.split(","):
            if len(matches := _matches(wanted, names)) != 1:
                count = "several columns are" if matches else "no column is"
                _refuse(f"{count} named {wanted!r}: give another name with --column", names)
            found += matches
    return found


def _matches(wanted: str, names: Sequence[str]) -> list[str]:
    """Return the column of this name, or else all that differ only in case, spaces or a `#2`."""

    def loosely(name: str) -> str:
        return name.strip().casefold().replace(" ", "_")

    if wanted in names:
        return [wanted]
    return [name for name in names if loosely(re.sub(r"#\d+$", "", name)) == loosely(wanted)]


def _choose(model: ModelInputs, sample: Sequence[Cells], *, has_header: bool) -> list[str]:
    """Return the columns that have the names that the model expects, or else the only ones that could fit."""
    names = list(sample[0])
    if model.columns:
        # The server knows which columns may be left out, and names any other that a row lacks.
        if not (present := [each for each in model.columns if _matches(each, names)]):
            _refuse(f"the model takes the columns {_listed(model.columns)}: {_NAME_EACH}", names)
        return _find_asked(present, names)
    pair = [str(each.key) for each in model.pair]
    if pair and all(_matches(key, names) for key in pair):
        return _find_asked(pair, names)
    if model.takes_one_value and (usual := [each for each in _USUAL_NAMES if _matches(each, names)]):
        return _find_asked(usual[:1], names)
    candidates = [name for name in names if not _IDENTIFIER.fullmatch(name)]
    if not model.width and len(names) > 1:
        candidates = [name for name in candidates if _holds_text([row[name] for row in sample])]
    if has_header and _is_data(names, candidates):
        _refuse("the first row looks like data: add --no-header, or name a column with --column", names)
    if has_header and _may_be_title(names, [list(row.values()) for row in sample]):
        _refuse("the first row may be a title: give the name from the header with --column", names)
    # Two columns with other names are not taken as a pair, because nothing says which comes first.
    if len(candidates) != (model.width or 1) or not (model.width or model.takes_one_value):
        _refuse(_what_it_takes(model), names)
    return candidates


def _what_it_takes(model: ModelInputs) -> str:
    pair = " and ".join(str(each.key) for each in model.pair)
    if model.width:
        count = "a row of numbers" if model.width == -1 else f"{model.width} columns"
        return f"the model takes {count}: name each with --column, in the model's order"
    if not model.takes_one_value:
        return f"the model takes two columns, its {pair}: {_NAME_EACH}"
    return "choose the model's input with --column NAME"


def _model_keys(model: ModelInputs, chosen: Sequence[str]) -> list[str]:
    """Return the model's name for each column. Columns with other names stand for the model's, in order."""
    matches = [_matches(name, model.columns) for name in chosen]
    is_in_order = all(found in ([], [own]) for found, own in zip(matches, model.columns, strict=False))
    if len(chosen) == len(model.columns) and is_in_order:
        return model.columns
    return [found[0] if found else name for name, found in zip(chosen, matches, strict=True)]


def _holds_text(cells: Sequence[object]) -> bool:
    """Return whether at least half of a column's values are words. An empty one could hold anything."""
    texts = [cell.strip() for cell in cells if isinstance(cell, str) and cell.casefold() not in _MISSING]
    words = sum(any(map(str.isalpha, each)) and not NUMBER.fullmatch(each) for each in texts)
    return all(map(is_empty, cells)) or 2 * words >= len(texts) > 0


def _is_data(names: Sequence[str], candidates: Sequence[str]) -> bool:
    """Return whether a header has numbers or sentences. pandas numbers unnamed columns from 0."""
    plain = (re.sub(r"#\d+$", "", name) for name in names)
    numbers = [name for name in plain if NUMBER.fullmatch(name) or _DECIMAL_COMMA.fullmatch(name)]
    is_numbered = len(numbers) == len(list(filter(None, names))) and any(
        numbers == [str(first + at) for at in range(len(numbers))] for first in (0, 1)
    )
    is_sentence = len(candidates) == 1 and re.search(r"(\S+\s+){2}\S|[.!]$", candidates[0])
    return bool((numbers and not is_numbered) or is_sentence)


def _may_be_title(names: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Return whether the row that was taken for the header could be a title, with the header below it."""
    if len(names) > 1 or names[0] == "1":  # `--no-header` gives that name.
        return heads_numbers(rows)
    if _VARIABLE_NAME.fullmatch(names[0]):
        return bool(_VARIABLE_NAME.fullmatch(rows[0][0].lower()))
    return any(_FEW_WORDS.fullmatch(cell.strip()) for (cell,) in rows[:MAX_TITLE_ROWS])


def _read_number(cell: str, column: str, has_decimal_commas: bool) -> object:
    """Return a cell as a number, a boolean or a missing value. Other text stays, as it may be a category."""
    text = cell.strip()
    if has_decimal_commas and _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    elif _FORMATTED_NUMBER.fullmatch(text) and (has_decimal_commas or not NUMBER.fullmatch(text)):
        mark = "comma, as other rows have," if has_decimal_commas else "point"
        raise SetupError(
            f"{column!r} has {text[:40]!r}: write numbers with a decimal {mark} and no thousands separator"
        )
    if NUMBER.fullmatch(text) or text.casefold().lstrip("+-") in ("inf", "infinity"):
        if not math.isfinite(number := float(text)):
            raise SetupError(f"{column!r} has {text[:40]!r}, which is not a finite number")
        return int(text) if text.lstrip("+-").isdecimal() else number
    return None if text.casefold() in _MISSING else _BOOLEANS.get(text.casefold(), cell)


def _refuse(problem: str, names: Sequence[str]) -> NoReturn:
    raise SetupError(f"{problem}. The columns are {_listed(names)}")


def _listed(names: Sequence[str]) -> str:
    return list_names([repr(name[:60]) for name in names], _MAX_LISTED)
