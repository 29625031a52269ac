"""Reads the inputs that a command line names: values, files, tables, folders and standard input."""

import codecs
import contextlib
import io
import itertools
import json
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import msgspec

from batchyard.errors import SetupError
from batchyard.tools.columns import ModelInputs
from batchyard.tools.rows import EMPTY, RowReader, is_whole_body
from batchyard.tools.tables import CsvTable, looks_like_table

_SEPARATORS = {"csv": ",", "tsv": "\t"}
_FORM_BY_SUFFIX = {
    ".txt": "text",
    ".md": "text",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
}
"""How a file is read without `--read-as`. Any other file is sent as bytes."""
_KNOWN_SUFFIXES = (
    "txt|md|[ct]sv|xlsx?|ods|parquet|jsonl?|ndjson|"
    "jpe?g|png|webp|avif|gif|bmp|tiff?|heic|wav|mp3|flac|ogg|opus|m4a|webm"
)
_LOOKS_LIKE_PATH = re.compile(
    rf"""(\.{{0,2}}|~)/\S*  # an absolute or explicitly relative path
    | [^\s:"]+ (/ | \.({_KNOWN_SUFFIXES}) | /[^\s:/"]+\.[a-z]\w{{0,7}})  # a folder, or a suffix
    | [^:/"]+ / [^:"]+ \.({_KNOWN_SUFFIXES})  # a path with spaces""",
    re.IGNORECASE | re.VERBOSE,
)
"""Matches arguments that were probably meant as paths, so that a mistyped one is not sent as text."""
_JSON_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)
_STDIN = "stdin"


def read_argument(text: str) -> object:
    """Read one `--input` of `batchyard check`: a file's bytes for `@PATH`, else JSON, else plain text."""
    if text.startswith("@"):
        return _read(Path(text[1:]))
    return _json_or_text(text, text[:80])


def read_parameters(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except _JSON_ERRORS as error:
        raise SetupError(f"--parameters must be a JSON object: {error}") from None


def is_table_file(argument: str) -> bool:
    """Return whether an argument names a file of rows: CSV, TSV or JSON Lines."""
    form = _FORM_BY_SUFFIX.get(Path(argument).suffix.lower())
    return form in (*_SEPARATORS, "jsonl") and os.path.isfile(argument)  # noqa: PTH113 (Path's may raise)


@dataclass(frozen=True)
class RequestContent:
    """The inputs and parameters of one request."""

    inputs: Any
    """A JSON value, or bytes, or the `Path` of a file whose bytes are read while they are sent."""
    parameters: dict[str, Any] = field(default_factory=dict)


class NamedInput(NamedTuple):
    """One input that has not been read yet."""

    name: str
    """The name by which the user can find the input, such as `texts.jsonl:7`."""
    read: Callable[[], object]
    """Reads the input. This is put off until it is needed, so that an error fails only this input."""
    cells: Mapping[str, str | msgspec.Raw] | None = None
    """If the input is a table's row, all of its cells, as they were written."""
    may_share_request: bool = False
    """Whether the input may wait for the next ones, so that they are sent as one list."""


class TableOptions(NamedTuple):
    """The command's `--column` and `--no-header`."""

    columns: Sequence[str] = ()
    has_header: bool = True


class InputReader:
    """Iterates over the inputs that the arguments name.

    The constructor checks the arguments, and raises SetupError for a mistaken one. A file is read only when
    the iteration reaches it, and that raises SetupError for a table whose rows cannot be read at all.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        form: str | None = None,
        parameters: str = "{}",
        table: TableOptions = TableOptions(),  # noqa: B008 (it is immutable)
        output: Path | None = None,
    ) -> None:
        """`output` is where the results will go. It cannot be an input, and is skipped in a folder."""
        if not arguments and os.isatty(0):
            raise SetupError("give an input: a text, a file, a folder, or - for standard input")
        self.parameters = read_parameters(parameters)
        self.model = ModelInputs()
        """What the model takes, which decides the columns that are read from a table."""
        self._table = table
        self._entries: list[NamedInput | _InputFile] = []
        for number, argument in enumerate(arguments or ["-"], 1):
            self._entries += _expand_argument(argument, f"input {number}", form, table, output)
        self._files = [each for each in self._entries if isinstance(each, _InputFile)]
        tables = [each for each in self._files if each.form in (*_SEPARATORS, "jsonl")]
        if table != TableOptions() and len(tables) < len(self._entries):
            raise SetupError(
                "--column and --no-header apply to tables, so every input must be CSV, TSV or JSON Lines: "
                "if a file has another suffix, add --read-as csv, tsv or jsonl"
            )

    def __iter__(self) -> Iterator[NamedInput]:
        return self.read(lambda _: None)

    def read(self, notify: Callable[[str], None]) -> Iterator[NamedInput]:
        """Yield every input. `notify` is told how each table is read, where that is not plain to see."""
        for source in self._entries:
            if isinstance(source, _InputFile):
                yield from source.inputs(RowReader(self.model, self._table.columns, notify))
            else:
                yield source

    def with_distinct_columns(self) -> Iterator[NamedInput]:
        """Yield enough inputs to show every column. Of a CSV file, that is only the first row."""
        for source in self._entries:
            if isinstance(source, _InputFile):
                rows = source.inputs(RowReader(self.model, self._table.columns, lambda _: None))
                yield from itertools.islice(rows, 1 if source.form in _SEPARATORS else None)
            else:
                yield source

    def read_request(self, named: NamedInput) -> RequestContent | None:
        """Read an input, or return None for an empty line or cell. A row is sent as a list of one.

        If the input is a complete request body, its parameters override `--parameters`.
        """
        value: Any = named.read()
        if value is EMPTY:
            return None
        if named.cells is not None:
            return RequestContent([value], self.parameters)
        if not is_whole_body(value):
            return RequestContent(value, self.parameters)
        if not isinstance(own := value.get("parameters") or {}, dict):
            raise SetupError(f'{named.name}: "parameters" must be a JSON object')
        return RequestContent(value["inputs"], self.parameters | own)

    def count(self) -> int | None:
        """Return the number of inputs, or None if they come from a pipe, which counting would consume."""
        if not self.can_read_twice:
            return None
        count = 0
        with contextlib.suppress(SetupError):  # The run reports it, after the rows that come before it.
            for _ in self:
                count += 1
        return count

    @property
    def can_read_twice(self) -> bool:
        return not any(each.is_pipe and each.has_rows for each in self._files)

    @property
    def has_rows(self) -> bool:
        """Whether any file has one input on each line or row."""
        return any(each.has_rows for each in self._files)

    @property
    def is_single(self) -> bool:
        return len(self._entries) == 1 and not self.has_rows


class _InputFile:
    """A file of one input, or of one input on each line or row. A path of None means standard input."""

    def __init__(self, path: Path | None, form: str | None, table: TableOptions) -> None:
        self._path, self._name, self._has_header = path, str(path or _STDIN), table.has_header
        self.is_pipe = not (path and os.path.isfile(path))  # noqa: PTH113 (Path's may raise)
        self._is_form_given = bool(form)
        self.form = form or (
            _FORM_BY_SUFFIX.get(path.suffix.lower(), "bytes") if path and not self.is_pipe else None
        )
        self.has_rows = self.form in ("lines", "jsonl", *_SEPARATORS)

    def inputs(self, rows: RowReader) -> Iterator[NamedInput]:
        try:
            if self.form in _SEPARATORS:
                yield from self._table_rows(rows, _SEPARATORS[self.form])
            elif self.has_rows:
                yield from self._lines(rows)
            else:
                yield NamedInput(self._name, self._read_whole)
        except (OSError, UnicodeError) as error:
            yield NamedInput(self._name, partial(_raise_unreadable, self._name, error))

    def _table_rows(self, rows: RowReader, separator: str) -> Iterator[NamedInput]:
        with io.TextIOWrapper(self._open(), "utf-8-sig", "surrogateescape", newline="") as lines:
            table = CsvTable(lines, self._name, separator, rows.expected_names, has_header=self._has_header)
            for line, cells, value in rows.from_csv(table, self._name):
                name = f"{self._name}:{line}"
                yield NamedInput(name, partial(_value_of, value, name), cells, may_share_request=True)

    def _lines(self, rows: RowReader) -> Iterator[NamedInput]:
        # A pipe's next line may never come. A custom model may rely on getting one request for each line.
        may_share = not (self.is_pipe or rows.model.is_custom)
        with self._open() as file:
            # Invalid bytes are let through here, so that they fail only their own line.
            lines = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "surrogateescape")
            for number, line in enumerate(lines, 1):
                # Concatenated files have a byte order mark at the start of each part.
                text, name = line.removeprefix("\ufeff").removesuffix("\n"), f"{self._name}:{number}"
                if self.form == "lines":
                    read = partial(_checked_text, text, name) if text.strip() else lambda: EMPTY
                    yield NamedInput(name, read, None, may_share)
                elif row := rows.from_json(text, name):
                    yield NamedInput(name, partial(_value_of, row[1], name), row[0], not self.is_pipe)
                elif text.strip():
                    yield NamedInput(name, partial(_parse_json_line, text, name), None, may_share)

    def _open(self) -> io.BufferedReader:
        # sys.stdin is avoided, because a thread blocked in it would hold its lock during the exit.
        return self._path.open("rb") if self._path else open(0, "rb", closefd=False)

    def _read_whole(self) -> object:
        try:
            with self._open() as file:
                if self.form == "bytes" and not self.is_pipe:
                    return self._path
                content = file.read()
        except OSError as error:
            _raise_unreadable(self._name, error)
        if not content:
            raise SetupError(f"{self._name}: it is empty")
        if self.form == "bytes":
            return content
        try:
            text = codecs.decode(content, json.detect_encoding(content))
        except UnicodeError as error:
            return _raise_unreadable(self._name, error) if self.form else content
        text = text.replace("\r\n", "\n").removesuffix("\n")
        if self.form != "json" and not self._is_form_given and looks_like_table(text):
            raise SetupError(f"{self._name}: this may be a table: add --read-as csv, or --read-as text")
        if self.form:
            return _parse_json(text, self._name) if self.form == "json" else text
        return content if "\0" in text else _parse_piped(text, self._name)


def _value_of(value: object, name: str) -> object:
    if isinstance(value, SetupError):
        raise SetupError(f"{name}: {value}")
    return value


def _expand_argument(
    argument: str, name: str, form: str | None, table: TableOptions, output: Path | None
) -> list[NamedInput | _InputFile]:
    """Return what one argument stands for: a value, a file, a folder's files, or standard input."""
    if argument == "-":
        if _is_output(os.fstat(0), output):
            raise SetupError("standard input is also the output: write the results to another file")
        return [_InputFile(None, form, table)]
    has_at_sign = argument.startswith("@")
    target = argument.removeprefix("@")
    if not (has_at_sign or os.path.lexists(target) or _LOOKS_LIKE_PATH.fullmatch(target)):
        value = _json_or_text(argument, name)
        return [NamedInput(name, lambda: value)]
    path, form = Path(target), form or ("bytes" if has_at_sign else None)
    try:
        mode = path.stat().st_mode
        if stat.S_ISREG(mode):
            path.open("rb").close()
        if _is_output(path.stat(), output):
            raise SetupError(f"{path} is an input: write the results to another file")
        files = list(_files_in(path, output)) if stat.S_ISDIR(mode) else [path]
    except OSError as error:
        as_text = f""". To send it as text, write '"{argument}"'""" if not os.path.lexists(target) else ""
        raise SetupError(f"{error.filename}: {error.strerror}{as_text}") from None
    if not files:
        raise SetupError(f"{path}: the folder holds no file")
    return [_InputFile(file, form, table) for file in files]


def _files_in(folder: Path, output: Path | None) -> Iterator[Path]:
    """Yield a folder's files at any depth, by name. Hidden files and our own output file are skipped."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _files_in(path, output)
        elif not path.exists():
            yield path  # A broken link is yielded too, so that it gets reported.
        elif path.is_file() and not _is_output(path.stat(), output):
            yield path


def _is_output(file: os.stat_result, output: Path | None) -> bool:
    """Return whether this is the file that `--output` names, or the one that standard output goes to."""
    outputs = [os.fstat(1), *([output.stat()] if output and output.exists() else [])]
    return stat.S_ISREG(file.st_mode) and any(os.path.samestat(file, each) for each in outputs)


def _parse_piped(text: str, name: str) -> object:
    """Parse piped text as one input. Text that looks like JSON Lines is refused, instead of guessed at."""
    first, _, rest = text.strip().partition("\n")
    if rest and first.startswith(("{", "[", '"')) and _is_json(first):
        raise SetupError(f"{name}: this may be JSON Lines: add --read-as jsonl, or --read-as text")
    return _json_or_text(text, name)


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except _JSON_ERRORS:
        return False
    return True


def _json_or_text(text: str, name: str) -> object:
    if text.lstrip().startswith(("{", "[")):
        return _parse_json(text, name, "JSON takes double quotes, and so does a text that starts like it")
    return _parse_json(text, name) if _is_json(text) else _checked_text(text, name)


def _parse_json_line(text: str, name: str) -> object:
    if text.strip() in ("[", "{"):
        return _parse_json(text, name, "Each line is one input. If the whole file is one, add --read-as json")
    is_plain_text = not text.lstrip().startswith(("{", "[", '"'))
    return _parse_json(text, name, "For lines of plain text, add --read-as lines" if is_plain_text else "")


def _parse_json(text: str, name: str, advice: str = "") -> object:
    try:
        return msgspec.json.decode(_checked_text(text, name))
    except _JSON_ERRORS as error:
        reason = str(error).removeprefix("JSON is malformed: ")
        raise SetupError(f"{name}: not valid JSON: {reason}{advice and '. '}{advice}") from None


def _checked_text(text: str, name: str) -> str:
    try:
        text.encode()
    except UnicodeError as error:
        _raise_unreadable(name, error)
    return text


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        _raise_unreadable(str(path), error)


def _raise_unreadable(name: str, error: OSError | UnicodeError) -> NoReturn:
    reason = error.strerror if isinstance(error, OSError) else "not valid UTF-8 or UTF-16: save it as UTF-8"
    raise SetupError(f"{name}: {reason}") from None
