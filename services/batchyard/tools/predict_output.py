"""Prints the output of `batchyard predict`: results on standard output, the rest on standard error."""

import sys
from typing import Self

import msgspec
from rich import progress

from batchyard.tools.client import ApiAnswer, RequestFailed
from batchyard.tools.inputs import InputReader
from batchyard.tools.terminal import escape_controls, json_line, make_console, print_notice


class ResultPrinter:
    """A context manager that prints results, counts failures, and shows a progress bar on a terminal."""

    def __init__(self, inputs: InputReader, *, as_json: bool, stream: bool) -> None:
        self._as_json, self._stream = as_json, stream
        self._is_terminal = sys.stdout.isatty()
        self._shows_names = self._is_terminal and not inputs.is_single
        self._notices: set[str] = set()
        self._line_is_open = False
        self.failures = self.ended = 0
        screen = make_console(stderr=True)
        # A stream's unfinished line cannot share a terminal with the progress bar.
        self._has_bar = screen.is_interactive and not (inputs.is_single or (stream and self._is_terminal))
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("left"),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}", style="red"),
            console=screen,
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=inputs.count() if self._has_bar else None)

    def __enter__(self) -> Self:
        if self._has_bar:
            self._bar.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._has_bar:
            self._bar.stop()
        if error:
            self._close_line()
        elif self.failures and self.ended > 1:
            print_notice(f"{self.failures} of {self.ended} inputs failed")

    def answer(self, name: str, answer: ApiAnswer) -> None:
        """Print an answer, or one chunk of a stream."""
        if "Batchyard-Truncated" in answer.headers:
            print_notice(f"{name}: it was cut to the model's limit")
        if self._as_json:
            self._write(
                json_line(
                    {"input": escape_controls(name), "chunk" if self._stream else "answer": answer.json}
                )
            )
            return
        label = f"{escape_controls(name)}: " if self._shows_names and not self._line_is_open else ""
        if self._stream and (text := _text_of(answer.json)) is not None:
            print(label + escape_controls(text, keep="\n\t"), end="", flush=True)
            self._line_is_open = True
        else:
            self._close_line()
            self._write(label + json_line(answer.json))

    def end(self, name: str, failure: RequestFailed | None) -> None:
        """Count an input as finished, and report its failure if it has one."""
        self._close_line()
        self.ended += 1
        if failure:
            self.failures += 1
            fields = {"error": escape_controls(str(failure)), "code": failure.code}
            if self._as_json or not self._is_terminal:
                self._write(json_line({"input": escape_controls(name)} | fields if self._as_json else fields))
            print_notice(f"{name}: {failure}")
        self._bar.update(
            self._task, advance=1, description=f"{self.failures} failed" if self.failures else ""
        )

    def note_once(self, text: str) -> None:
        if text not in self._notices:
            self._notices.add(text)
            print_notice(text)

    def _write(self, line: str) -> None:
        if self._has_bar and self._is_terminal:
            self._bar.console.out(line)  # This prints above the progress bar.
        else:
            print(line, flush=True)

    def _close_line(self) -> None:
        if self._line_is_open:
            self._line_is_open = False
            print(flush=True)


def _text_of(chunk: msgspec.Raw) -> str | None:
    """Return a chunk's text, or None if it is not a chunk of text."""
    value = msgspec.json.decode(chunk)
    text = value.get("text_output") if isinstance(value, dict) else value
    return text if isinstance(text, str) else None
