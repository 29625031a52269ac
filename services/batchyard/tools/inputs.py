"""Reads the inputs that a command line names: values, files, folders and standard input."""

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

_FORM_BY_SUFFIX = {".txt": "text", ".md": "text", ".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl"}
"""How a file is read without `--read-as`. Any other file is sent as bytes."""
_KNOWN_SUFFIXES = (
    "txt|md|csv|jsonl?|ndjson|jpe?g|png|webp|avif|gif|bmp|tiff?|heic|wav|mp3|flac|ogg|opus|m4a|webm"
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


def is_whole_body(value: object) -> bool:
    """Return whether a value is a complete request body, with the inputs under the key "inputs"."""
    return isinstance(value, dict) and value.keys() - {"parameters", "stream"} == {"inputs"}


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


class InputReader:
    """Iterates over the inputs that the arguments name.

    The constructor checks the arguments, and raises SetupError for a mistaken one. A file is read only when
    the iteration reaches it.
    """

    def __init__(self, arguments: Sequence[str], form: str | None = None, parameters: str = "{}") -> None:
        if not arguments and os.isatty(0):
            raise SetupError("give an input: a text, a file, a folder, or - for standard input")
        self._parameters = read_parameters(parameters)
        self._entries: list[NamedInput | _InputFile] = []
        for number, argument in enumerate(arguments or ["-"], 1):
            self._entries += _expand_argument(argument, f"input {number}", form)

    def __iter__(self) -> Iterator[NamedInput]:
        for source in self._entries:
            yield from source.inputs() if isinstance(source, _InputFile) else [source]

    def read_request(self, named: NamedInput) -> RequestContent:
        """Read an input. If it is a complete request body, its parameters override `--parameters`."""
        value: Any = named.read()
        if not is_whole_body(value):
            return RequestContent(value, self._parameters)
        if not isinstance(own := value.get("parameters") or {}, dict):
            raise SetupError(f'{named.name}: "parameters" must be a JSON object')
        return RequestContent(value["inputs"], self._parameters | own)

    def count(self) -> int | None:
        """Return the number of inputs, or None if they come from a pipe, which counting would consume."""
        if any(isinstance(each, _InputFile) and each.is_pipe and each.has_lines for each in self._entries):
            return None
        return sum(1 for _ in self)

    @property
    def is_single(self) -> bool:
        first, *others = self._entries
        return not others and not (isinstance(first, _InputFile) and first.has_lines)


class _InputFile:
    """A file of one input, or of one input on each line. A path of None means standard input."""

    def __init__(self, path: Path | None, form: str | None) -> None:
        self._path, self._name = path, str(path or _STDIN)
        self.is_pipe = not (path and os.path.isfile(path))  # noqa: PTH113 (Path's may raise)
        self._form = form or (
            _FORM_BY_SUFFIX.get(path.suffix.lower(), "bytes") if path and not self.is_pipe else None
        )
        self.has_lines = self._form in ("lines", "jsonl")

    def inputs(self) -> Iterator[NamedInput]:
        if not self.has_lines:
            yield NamedInput(self._name, self._read_whole)
            return
        try:
            with self._open() as file:
                # Invalid bytes are let through here, so that they fail only their own line.
                lines = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "surrogateescape")
                for number, line in enumerate(lines, 1):
                    # Concatenated files have a byte order mark at the start of each part.
                    if (text := line.removeprefix("\ufeff").removesuffix("\n")).strip():
                        name = f"{self._name}:{number}"
                        yield NamedInput(
                            name,
                            partial(_parse_json_line if self._form == "jsonl" else _checked_text, text, name),
                        )
        except (OSError, UnicodeError) as error:
            yield NamedInput(self._name, partial(_raise_unreadable, self._name, error))

    def _open(self) -> io.BufferedReader:
        # sys.stdin is avoided, because a thread blocked in it would hold its lock during the exit.
        return self._path.open("rb") if self._path else open(0, "rb", closefd=False)

    def _read_whole(self) -> object:
        try:
            with self._open() as file:
                if self._form == "bytes" and not self.is_pipe:
                    return self._path
                content = file.read()
        except OSError as error:
            _raise_unreadable(self._name, error)
        if not content:
            raise SetupError(f"{self._name}: it is empty")
        if self._form == "bytes":
            return content
        try:
            text = codecs.decode(content, json.detect_encoding(content))
        except UnicodeError as error:
            return _raise_unreadable(self._name, error) if self._form else content
        text = text.replace("\r\n", "\n").removesuffix("\n")
        if self._form:
            return _parse_json(text, self._name) if self._form == "json" else text
        return content if "\0" in text else _parse_piped(text, self._name)


def _expand_argument(argument: str, name: str, form: str | None) -> list[NamedInput | _InputFile]:
    """Return what one argument stands for: a value, a file, a folder's files, or standard input."""
    if argument == "-":
        return [_InputFile(None, form)]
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
        files = list(_files_in(path)) if stat.S_ISDIR(mode) else [path]
    except OSError as error:
        as_text = f""". To send it as text, write '"{argument}"'""" if not os.path.lexists(target) else ""
        raise SetupError(f"{error.filename}: {error.strerror}{as_text}") from None
    if not files:
        raise SetupError(f"{path}: the folder holds no file")
    return [_InputFile(file, form) for file in files]


def _files_in(folder: Path) -> Iterator[Path]:
    """Yield a folder's files at any depth, by name. Hidden files and our own output file are skipped."""
    output = os.fstat(1)
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _files_in(path)
        elif not path.exists() or (path.is_file() and not os.path.samestat(path.stat(), output)):
            yield path  # A broken link is yielded too, so that it gets reported.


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
