"""Builds the records that `batchyard predict` writes: an input's own columns, and then its result."""

import hashlib
from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec

from batchyard.tools.inputs import NamedInput
from batchyard.tools.predict_requests import InputResult
from batchyard.tools.tables import NUMBER
from batchyard.tools.terminal import escape_controls

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
"""The characters that start a formula. Excel in East Asia also takes their full-width forms."""
_DIGEST_BYTES = 4


def own_fields(named: NamedInput) -> Mapping[str, object]:
    """Return a row's cells. Any other input is known by its name."""
    return named.cells or {"input": escape_controls(named.name)}


def result_fields(result: InputResult) -> dict[str, object]:
    if result.failure:
        return {"error": escape_controls(str(result.failure)), "code": result.failure.code}
    return {"answer": result.answer}


def best_label(answer: msgspec.Raw | None) -> dict[str, object]:
    """Return the first `label` and `score` of a classifier's answer, which a spreadsheet can sort by."""
    best = msgspec.json.decode(answer) if answer else None
    while isinstance(best, list) and best:
        best = best[0]
    return {name: best[name] for name in ("label", "score") if name in best} if isinstance(best, dict) else {}


def free_name(name: str, taken: Collection[str]) -> str:
    """Return the name for a result's field, such that it replaces none of the input's columns."""
    while name in taken:
        name = f"model_{name}"
    return name


def spreadsheet_cell(value: object) -> str:
    """Return a value as a cell. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, msgspec.Raw):
        text = bytes(value).decode()
        value = msgspec.json.decode(value) if text.startswith('"') or text == "null" else text
    text = "" if value is None else str(value)
    start = text.lstrip()  # A spreadsheet may trim spaces before it looks for a formula.
    is_negative_number = start.startswith("-") and NUMBER.fullmatch(start.replace(",", ".", 1))
    is_formula = start.startswith(_FORMULA_STARTS) and not is_negative_number
    return f"'{text}" if is_formula or text.startswith(("\t", "\r", "\n")) else text


def digest(*values: object) -> str:
    """Return a short hash of JSON values. A path stands for its file's bytes. Keys may be in any order."""

    def file_digest(path: Path) -> str:
        try:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError:
            return ""  # Sending the file will fail, and say why.

    encoded = msgspec.json.encode(values, enc_hook=file_digest, order="sorted")
    return hashlib.blake2b(encoded, digest_size=_DIGEST_BYTES).hexdigest()
