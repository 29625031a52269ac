"""Writes the file that `batchyard predict --output` names, and finds where an interrupted run stopped.

The file is its own checkpoint. Records are only appended, in input order, and each ends with a checksum of
the model's revision, of the parameters and of its input. To resume, the inputs are read again beside the
records, and every checksum must match.
"""

import csv
import fcntl
import io
import os
import re
import stat
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Self

import msgspec

from batchyard.errors import BatchyardError, BreakerOpen, BrokerUnavailable, SetupError
from batchyard.tools import predict_records as records
from batchyard.tools.predict_requests import PendingInput
from batchyard.tools.tables import MAX_CELL_CHARACTERS
from batchyard.tools.terminal import json_line

_SEPARATOR_BY_SUFFIX = {".jsonl": None, ".ndjson": None, ".csv": ",", ".tsv": "\t"}
_CHECKSUM = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{8}){2}")
_DIFFERENCES = (
    "another model, or from before an update of this one. To go on, serve that revision again",
    "other --parameters",
    "another input, or another --column",
)
_OUTAGES = (BreakerOpen.code, BrokerUnavailable.code, "http_502", "http_503")
_START_AGAIN = "To start again, delete it, or give another --output"


class ResumedRecord(NamedTuple):
    checksum: str
    has_failed: bool


class ResultFile:
    """A context manager that holds the output file, and an exclusive lock on it.

    Call `begin`, then `skip` for each input until it returns None, and then `write` for the other inputs.
    """

    def __init__(self, path: Path, *, resume: bool) -> None:
        if path.suffix.lower() not in _SEPARATOR_BY_SUFFIX:
            raise SetupError(f"{path}: --output must end in .jsonl, .csv or .tsv")
        self.path, self._resume = path, resume
        self._separator = _SEPARATOR_BY_SUFFIX[path.suffix.lower()]

    @property
    def has_header(self) -> bool:
        """Whether the columns must all be known before the first record."""
        return self._separator is not None

    def __enter__(self) -> Self:
        try:
            self._file = self.path.open("a+b")
        except OSError as error:
            raise SetupError(f"{self.path}: {error.strerror or 'it is not a regular file'}") from None
        try:
            self._claim()
        except SetupError:
            self._file.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            self._file.flush()
            os.fsync(self._file.fileno())

    def begin(self, columns: Collection[str], settings: Sequence[object], *, has_labels: bool) -> None:
        """Set the input's columns, and what every checksum covers: the model and the parameters."""
        results = ["answer", *(("label", "score") if has_labels else ()), "error", "code", "checksum"]
        self._columns, self._has_labels = dict.fromkeys(columns), has_labels
        self._result_names = {name: records.free_name(name, columns) for name in results}
        self._settings = "-".join(map(records.digest, settings))
        self._kept_bytes = 0
        self._file.seek(0)
        self._earlier = self._read_table() if self.has_header else self._read_json_lines()

    def skip(self, pending: PendingInput | None) -> ResumedRecord | None:
        """Return the input's record if an earlier run wrote it. None stands for the end of the inputs."""
        if not (record := next(self._earlier, None)):
            self._file.truncate(self._kept_bytes)  # This drops a record that was only partly written.
            if self.has_header and not self._kept_bytes:
                self._append(self._header())
            return None
        if pending is None:
            raise self._cannot_resume("it has more rows than the input")
        parts = zip(record.checksum.split("-"), self._checksum(pending).split("-"), _DIFFERENCES, strict=True)
        if cause := next((cause for theirs, ours, cause in parts if theirs != ours), None):
            raise self._cannot_resume(f"its row for {pending.named.name} is from {cause}")
        return record

    def write(self, inputs: Sequence[PendingInput]) -> None:
        """Append the records. A record is final, so an outage ends the run instead of failing rows."""
        for each in inputs:
            if (failure := each.result.failure) and failure.code in _OUTAGES:
                raise BatchyardError(f"{each.named.name}: {failure}. To go on from here later, add --resume")
        self._append("".join(map(self._table_row if self.has_header else self._json_line, inputs)))

    def _claim(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"{self.path}: another run is writing to it") from None
        status = os.fstat(self._file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise SetupError(f"{self.path}: it is not a regular file")
        if status.st_size and not self._resume:
            raise SetupError(f"{self.path} exists: to go on with it, add --resume. {_START_AGAIN}")

    def _append(self, text: str) -> None:
        self._file.write(text.encode())
        self._file.flush()

    def _checksum(self, pending: PendingInput) -> str:
        return f"{self._settings}-{pending.digest}"

    def _results(self, pending: PendingInput) -> dict[str, object]:
        return records.result_fields(pending.result) | {"checksum": self._checksum(pending)}

    def _json_line(self, pending: PendingInput) -> str:
        own = records.own_fields(pending.named)
        results = self._results(pending).items()
        renamed = {records.free_name(self._result_names[name], own): value for name, value in results}
        return json_line({**own, **renamed}) + "\n"

    def _table_row(self, pending: PendingInput) -> str:
        own, results = records.own_fields(pending.named), self._results(pending)
        if new := own.keys() - self._columns:
            raise SetupError(
                f"{pending.named.name}: the header of {self.path} has no place for {min(new)!r}, because the "
                "first row lacks it: read the input from a file, or write JSON Lines"
            )
        if self._has_labels:
            results |= records.best_label(pending.result.answer)
        return self._encode([*map(own.get, self._columns), *map(results.get, self._result_names)])

    def _header(self) -> str:
        return self._encode([*self._columns, *self._result_names.values()])

    def _encode(self, values: Sequence[object]) -> str:
        text, cells = io.StringIO(), list(map(records.spreadsheet_cell, values))
        # A spreadsheet may split at these too, so that a formula could start in the middle of a cell.
        quoting: Literal[0, 1] = (
            csv.QUOTE_ALL if re.search("[,;\t] *[-+=@]", "".join(cells)) else csv.QUOTE_MINIMAL
        )
        csv.writer(text, delimiter=self._separator or ",", quoting=quoting).writerow(cells)
        return text.getvalue()

    def _read_json_lines(self) -> Iterator[ResumedRecord]:
        for number, line in enumerate(self._file, 1):
            try:
                fields = msgspec.json.decode(line, type=dict[str, msgspec.Raw])
            except (msgspec.DecodeError, UnicodeError):
                if line.endswith(b"\n") or not line.startswith(b"{"):
                    raise self._not_a_record(number) from None
                return
            *others, last = fields or [""]
            checksum = bytes(fields.get(last, b"")).decode().strip('"')
            if not _CHECKSUM.fullmatch(checksum):
                raise self._not_a_record(number)
            if not line.endswith(b"\n"):
                return
            self._kept_bytes += len(line)
            yield ResumedRecord(checksum, bool(others) and others[-1].endswith("code"))

    def _read_table(self) -> Iterator[ResumedRecord]:
        header = self._header().encode()
        if (start := self._file.read(len(header))) != header:
            if header.startswith(start):
                return
            raise self._cannot_resume("its header is not the one for this input and this model")
        self._kept_bytes = len(header)
        csv.field_size_limit(max(MAX_CELL_CHARACTERS, size := os.fstat(self._file.fileno()).st_size))
        lines = (line.decode(errors="replace") for line in self._file if line.endswith(b"\n"))
        reader = csv.reader(lines, delimiter=self._separator or ",", strict=True)
        try:
            for cells in reader:
                if not (len(cells) > 2 and _CHECKSUM.fullmatch(cells[-1])):
                    raise self._not_a_record(reader.line_num + 1)
                self._kept_bytes = self._file.tell()
                yield ResumedRecord(cells[-1], bool(cells[-2]))
        except csv.Error:
            if self._file.tell() < size:  # Otherwise the last record was cut inside a quoted cell.
                raise self._not_a_record(reader.line_num + 1) from None

    def _not_a_record(self, line: int) -> SetupError:
        return self._cannot_resume(f"its line {line} was not written by `predict --output`")

    def _cannot_resume(self, cause: str) -> SetupError:
        return SetupError(f"{self.path} cannot be resumed: {cause}. {_START_AGAIN}")
