"""Follows a recording through its windows, and cuts each window's tokens into timed segments."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from batchyard.authoring import Item
from batchyard.tasks.audio.whisper_config import FRAME_SECONDS, FRAMES_PER_TIMESTAMP, DecodingOptions
from batchyard.tasks.audio.whisper_limits import count_sounding_frames, is_stalled
from batchyard.tasks.media.decode_audio import Samples


class Transcription:
    """The progress of one item: the frame that it has reached, and its segments so far."""

    def __init__(
        self, item: Item, window_frames: int, first_timestamp: int, prompt: Sequence[int] = ()
    ) -> None:
        self.item, self._features = item, item["clip" if "clip" in item else "recording"]
        self._window_frames, self._first_timestamp = window_frames, first_timestamp
        self.options, self.frame, self._windows = DecodingOptions(*item["options"].tolist()), 0, 0
        self.markers: list[int] = []
        """The tokens that began the first window. They name the language and the task for all the others."""
        self.prompt = list(prompt)
        """The tokens of the caller's prompt, which Whisper reads as the text before a window."""
        self.history: list[int] = []
        """The tokens of the finished segments, with their timestamps."""
        self.segments: list[tuple[list[int], float, float]] = []
        self.is_truncated = False
        """Whether a limit ended a window whose remainder no later window covers."""

    @property
    def frames_left(self) -> int:
        return int(self._features.shape[1]) - self.frame

    @property
    def window(self) -> Samples:
        part = self._features[:, self.frame : self.frame + self._window_frames]
        return np.pad(part, ((0, 0), (0, self._window_frames - part.shape[1])))

    @property
    def sounding_seconds(self) -> float:
        return count_sounding_frames(self.window) * FRAME_SECONDS

    def add_window(self, tokens: list[int], was_cut: bool) -> None:
        """Add a window's text and timestamps, and move on to where its last finished segment ended."""
        frames, first_timestamp = min(self.frames_left, self._window_frames), self._first_timestamp
        segments, finished_frames = split_segments(tokens, first_timestamp, frames)
        finished = _finished_length(tokens, first_timestamp)
        self._windows += 1
        if finished_frames < frames and is_stalled(
            self._windows, (self.frame + finished_frames) * FRAME_SECONDS
        ):
            segments.append(
                ([each for each in tokens[finished:] if each < first_timestamp], finished_frames, frames)
            )
            finished, finished_frames, was_cut = len(tokens), frames, True
        for words, *span in segments:
            start, end = ((self.frame + frame) * FRAME_SECONDS for frame in span)
            self.segments.append((words, start, end))
        self.history += tokens[:finished]
        self.is_truncated |= was_cut and finished_frames >= frames
        self.frame += finished_frames


def split_segments(
    tokens: Sequence[int], first_timestamp: int, frames: int
) -> tuple[list[tuple[list[int], int, int]], int]:
    """Return the finished segments of a window, and the number of frames that they cover.

    Each segment is its text tokens, its first frame and its last frame. Two timestamps in a row end one
    segment and begin the next. A segment that the window cut off is left for the next window.
    """
    times = [
        (each - first_timestamp) * FRAMES_PER_TIMESTAMP if each >= first_timestamp else None
        for each in tokens
    ]
    cuts, finished = _cuts(tokens, first_timestamp), _finished_length(tokens, first_timestamp)

    def words(start: int, end: int) -> list[int]:
        return [each for each in tokens[start:end] if each < first_timestamp]

    if not cuts:
        last = next((each for each in reversed(times) if each is not None), None)
        return [(words(0, len(tokens)), 0, last or frames)], frames
    edges = sorted({0, *cuts, finished})
    segments = [(words(a, b), times[a] or 0, times[b - 1] or 0) for a, b in pairwise(edges)]
    _, _, last_end = segments[-1]
    return segments, frames if finished == len(tokens) else (last_end or frames)


def _cuts(tokens: Sequence[int], first_timestamp: int) -> list[int]:
    return [at for at, pair in enumerate(pairwise(tokens), 1) if min(pair) >= first_timestamp]


def _finished_length(tokens: Sequence[int], first_timestamp: int) -> int:
    """Return how many of the tokens belong to finished segments. A single timestamp finishes the window."""
    cuts = _cuts(tokens, first_timestamp)
    return cuts[-1] if cuts and not tokens[-2] < first_timestamp <= tokens[-1] else len(tokens)
