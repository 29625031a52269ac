"""What `batchyard predict` shows: results on standard output, and progress and faults on standard error."""

import sys
from typing import Self

import msgspec
from rich import progress

from batchyard.tools.client import Answer, Failed
from batchyard.tools.inputs import Inputs
from batchyard.tools.terminal import console, inert, json_line, say


class Results:
    def __init__(self, inputs: Inputs, *, as_json: bool, stream: bool) -> None:
        self._as_json, self._stream = as_json, stream
        self._is_watched = sys.stdout.isatty()
        self._shows_names = self._is_watched and not inputs.is_single
        self._noted: set[str] = set()
        self._is_in_a_line = False
        self.failures = self.ended = 0
        screen = console(stderr=True)
        # A stream's unfinished line cannot share a terminal with a bar.
        self._has_bar = screen.is_interactive and not (inputs.is_single or (stream and self._is_watched))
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
            self._end_the_line()
        elif self.failures and self.ended > 1:
            say(f"{self.failures} of {self.ended} inputs failed")

    def answer(self, name: str, answer: Answer) -> None:
        """Or one chunk of it."""
        if "Batchyard-Truncated" in answer.headers:
            say(f"{name}: it was cut to the model's limit")
        if self._as_json:
            self._write(json_line({"input": inert(name), "chunk" if self._stream else "answer": answer.json}))
            return
        label = f"{inert(name)}: " if self._shows_names and not self._is_in_a_line else ""
        if self._stream and (text := _text_of(answer.json)) is not None:
            print(label + inert(text, keep="\n\t"), end="", flush=True)
            self._is_in_a_line = True
        else:
            self._end_the_line()
            self._write(label + json_line(answer.json))

    def end(self, name: str, failure: Failed | None) -> None:
        self._end_the_line()
        self.ended += 1
        if failure:
            self.failures += 1
            fields = {"error": inert(str(failure)), "code": failure.code}
            if self._as_json or not self._is_watched:
                self._write(json_line({"input": inert(name)} | fields if self._as_json else fields))
            say(f"{name}: {failure}")
        self._bar.update(
            self._task, advance=1, description=f"{self.failures} failed" if self.failures else ""
        )

    def note_once(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            say(text)

    def _write(self, line: str) -> None:
        if self._has_bar and self._is_watched:
            self._bar.console.out(line)  # above the bar
        else:
            print(line, flush=True)

    def _end_the_line(self) -> None:
        if self._is_in_a_line:
            self._is_in_a_line = False
            print(flush=True)


def _text_of(chunk: msgspec.Raw) -> str | None:
    value = msgspec.json.decode(chunk)
    text = value.get("text_output") if isinstance(value, dict) else value
    return text if isinstance(text, str) else None
