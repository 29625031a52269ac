"""What the command line names as inputs: values, files, folders and standard input."""

import codecs
import io
import json
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import msgspec

from batchyard.errors import SetupError

_FORMS = {".txt": "text", ".md": "text", ".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_KNOWN = "txt|md|csv|jsonl?|ndjson|jpe?g|png|webp|avif|gif|bmp|tiff?|heic|wav|mp3|flac|ogg|opus|m4a|webm"
_LIKE_A_PATH = re.compile(
    rf"""(\.{{0,2}}|~)/\S*  # from some folder
    | [^\s:"]+ (/ | \.({_KNOWN}) | /[^\s:/"]+\.[a-z]\w{{0,7}})  # a folder, a known kind, or any in a folder
    | [^:/"]+ / [^:"]+ \.({_KNOWN})  # with spaces""",
    re.IGNORECASE | re.VERBOSE,
)
_NOT_JSON = (msgspec.DecodeError, UnicodeError, RecursionError)
_STDIN = "stdin"


def read_argument(text: str) -> object:
    """JSON, or else text, or with `@PATH` a file's bytes."""
    if text.startswith("@"):
        return _read(Path(text[1:]))
    return _json_or_text(text, text[:80])


def read_parameters(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except _NOT_JSON as error:
        raise SetupError(f"--parameters must be a JSON object: {error}") from None


def is_whole_body(value: object) -> bool:
    return isinstance(value, dict) and value.keys() - {"parameters", "stream"} == {"inputs"}


@dataclass(frozen=True)
class Question:
    """What one request asks."""

    inputs: Any
    """A JSON value, bytes, or the `Path` of a file whose bytes are read as they are sent."""
    parameters: dict[str, Any] = field(default_factory=dict)


class Input(NamedTuple):
    name: str
    """Where the user will find it, such as `texts.jsonl:7`."""
    read: Callable[[], object]
    """Put off until it is needed, so that a fault is this input's alone."""


class Inputs:
    """The arguments are checked at once, and files are read only as they are reached."""

    def __init__(self, arguments: Sequence[str], form: str | None = None, parameters: str = "{}") -> None:
        if not arguments and os.isatty(0):
            raise SetupError("give an input: a text, a file, a folder, or - for standard input")
        self._parameters = read_parameters(parameters)
        self._sources: list[Input | _File] = []
        for number, argument in enumerate(arguments or ["-"], 1):
            self._sources += _sources(argument, f"input {number}", form)

    def __iter__(self) -> Iterator[Input]:
        for source in self._sources:
            yield from source.inputs() if isinstance(source, _File) else [source]

    def question(self, one: Input) -> Question:
        value: Any = one.read()
        if not is_whole_body(value):
            return Question(value, self._parameters)
        if not isinstance(own := value.get("parameters") or {}, dict):
            raise SetupError(f'{one.name}: "parameters" must be a JSON object')
        return Question(value["inputs"], self._parameters | own)

    def count(self) -> int | None:
        """None if to count them would use them up."""
        if any(isinstance(each, _File) and each.is_pipe and each.has_lines for each in self._sources):
            return None
        return sum(1 for _ in self)

    @property
    def is_single(self) -> bool:
        first, *others = self._sources
        return not others and not (isinstance(first, _File) and first.has_lines)


class _File:
    """With no path, standard input."""

    def __init__(self, path: Path | None, form: str | None) -> None:
        self._path, self._name = path, str(path or _STDIN)
        self.is_pipe = not (path and os.path.isfile(path))  # noqa: PTH113 (Path's may raise)
        self._form = form or (_FORMS.get(path.suffix.lower(), "bytes") if path and not self.is_pipe else None)
        self.has_lines = self._form in ("lines", "jsonl")

    def inputs(self) -> Iterator[Input]:
        if not self.has_lines:
            yield Input(self._name, self._whole)
            return
        try:
            with self._open() as file:
                # Bad bytes are kept, so that they fail their own line and no other.
                lines = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "surrogateescape")
                for number, line in enumerate(lines, 1):
                    # Files that were joined have a byte order mark at each seam.
                    if (text := line.removeprefix("\ufeff").removesuffix("\n")).strip():
                        name = f"{self._name}:{number}"
                        yield Input(name, partial(_json_line if self._form == "jsonl" else _text, text, name))
        except (OSError, UnicodeError) as error:
            yield Input(self._name, partial(_refuse, self._name, error))

    def _open(self) -> io.BufferedReader:
        # Not sys.stdin, whose lock a thread that still waits in it would hold at the exit.
        return self._path.open("rb") if self._path else open(0, "rb", closefd=False)

    def _whole(self) -> object:
        try:
            with self._open() as file:
                if self._form == "bytes" and not self.is_pipe:
                    return self._path
                content = file.read()
        except OSError as error:
            _refuse(self._name, error)
        if not content:
            raise SetupError(f"{self._name}: it is empty")
        if self._form == "bytes":
            return content
        try:
            text = codecs.decode(content, json.detect_encoding(content))
        except UnicodeError as error:
            return _refuse(self._name, error) if self._form else content
        text = text.replace("\r\n", "\n").removesuffix("\n")
        if self._form:
            return _json(text, self._name) if self._form == "json" else text
        return content if "\0" in text else _piped(text, self._name)


def _sources(argument: str, name: str, form: str | None) -> list[Input | _File]:
    if argument == "-":
        return [_File(None, form)]
    is_marked = argument.startswith("@")
    target = argument.removeprefix("@")
    if not (is_marked or os.path.lexists(target) or _LIKE_A_PATH.fullmatch(target)):
        value = _json_or_text(argument, name)
        return [Input(name, lambda: value)]
    path, form = Path(target), form or ("bytes" if is_marked else None)
    try:
        mode = path.stat().st_mode
        if stat.S_ISREG(mode):
            path.open("rb").close()
        files = list(_files_in(path)) if stat.S_ISDIR(mode) else [path]
    except OSError as error:
        as_text = f""". To send it as text, write '"{argument}"'""" if not os.path.lexists(target) else ""
        raise SetupError(f"{error.filename}: {error.strerror}{as_text}") from None
    if not files:
        raise SetupError(f"{path}: the folder holds no file")
    return [_File(file, form) for file in files]


def _files_in(folder: Path) -> Iterator[Path]:
    """By name, at any depth. Not hidden ones, and not the one that our own output is filling."""
    output = os.fstat(1)
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _files_in(path)
        elif not path.exists() or (path.is_file() and not os.path.samestat(path.stat(), output)):
            yield path  # a broken link too, so that it is reported


def _piped(text: str, name: str) -> object:
    first, _, rest = text.strip().partition("\n")
    if rest and first.startswith(("{", "[", '"')) and _is_json(first):
        raise SetupError(f"{name}: this may be JSON Lines: add --read-as jsonl, or --read-as text")
    return _json_or_text(text, name)


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except _NOT_JSON:
        return False
    return True


def _json_or_text(text: str, name: str) -> object:
    if text.lstrip().startswith(("{", "[")):
        return _json(text, name, "JSON takes double quotes, and so does a text that starts like it")
    return _json(text, name) if _is_json(text) else _text(text, name)


def _json_line(text: str, name: str) -> object:
    if text.strip() in ("[", "{"):
        return _json(text, name, "Each line is one input. If the whole file is one, add --read-as json")
    is_prose = not text.lstrip().startswith(("{", "[", '"'))
    return _json(text, name, "For lines of plain text, add --read-as lines" if is_prose else "")


def _json(text: str, name: str, advice: str = "") -> object:
    try:
        return msgspec.json.decode(_text(text, name))
    except _NOT_JSON as error:
        reason = str(error).removeprefix("JSON is malformed: ")
        raise SetupError(f"{name}: not valid JSON: {reason}{advice and '. '}{advice}") from None


def _text(text: str, name: str) -> str:
    try:
        text.encode()
    except UnicodeError as error:
        _refuse(name, error)
    return text


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        _refuse(str(path), error)


def _refuse(name: str, error: OSError | UnicodeError) -> NoReturn:
    reason = error.strerror if isinstance(error, OSError) else "not valid UTF-8 or UTF-16: save it as UTF-8"
    raise SetupError(f"{name}: {reason}") from None
