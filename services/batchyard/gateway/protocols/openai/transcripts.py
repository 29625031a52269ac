"""Writes the speech task's answer in each of OpenAI's response formats."""

import html
from collections.abc import Iterator
from typing import Annotated

import msgspec

from batchyard.errors import InvalidInput
from batchyard.gateway.protocols.openai.audio_form import AudioForm

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class TranscriptChunk(msgspec.Struct):
    text: str
    timestamp: tuple[_Seconds, _Seconds]


class Transcript(msgspec.Struct):
    """The answer of the speech task. A model gives only those of the optional fields that it knows."""

    text: str
    chunks: list[TranscriptChunk] | None = None
    language: str | None = None
    duration: _Seconds | None = None


def media_type(form: AudioForm) -> str:
    if form.stream:
        return "text/event-stream; charset=utf-8"
    if form.response_format.endswith("json"):
        return "application/json"
    return f"text/{'vtt' if form.response_format == 'vtt' else 'plain'}; charset=utf-8"


def write(transcript: Transcript, form: AudioForm, *, is_translation: bool) -> Iterator[bytes]:
    text = transcript.text.strip()
    if transcript.chunks is None and (form.timestamp_granularities or form.response_format in ("srt", "vtt")):
        raise InvalidInput("this model gives no timestamps: ask for the response_format json or text")
    if form.stream:
        yield b"data: %b\n\n" % msgspec.json.encode({"type": "transcript.text.delta", "delta": text})
        yield b"data: %b\n\n" % msgspec.json.encode({"type": "transcript.text.done", "text": text})
    elif form.response_format == "json":
        yield msgspec.json.encode({"text": text})
    elif form.response_format == "text":
        yield f"{text}\n".encode()
    elif form.response_format == "verbose_json":
        yield msgspec.json.encode(_verbose(transcript, is_translation))
    else:
        cues = _write_srt if form.response_format == "srt" else _write_vtt
        yield from map(str.encode, cues([each for each in transcript.chunks or () if each.text.strip()]))


def _verbose(transcript: Transcript, is_translation: bool) -> dict[str, object]:
    """Return the fields of `verbose_json`. What was not measured, such as `avg_logprob`, is absent."""
    fields: dict[str, object] = {
        "task": "translate" if is_translation else "transcribe",
        "language": "english" if is_translation else transcript.language,  # It is the text's language.
        "duration": transcript.duration,
        "text": transcript.text.strip(),
    }
    if transcript.chunks is not None:
        fields["segments"] = [
            {"id": at, "start": each.timestamp[0], "end": each.timestamp[1], "text": each.text}
            for at, each in enumerate(transcript.chunks)
        ]
    return fields


def _write_srt(chunks: list[TranscriptChunk]) -> Iterator[str]:
    for number, chunk in enumerate(chunks, 1):
        yield f"{number}\n{_span(chunk, ',')}\n{_one_line(chunk).replace('-->', '->')}\n\n"


def _write_vtt(chunks: list[TranscriptChunk]) -> Iterator[str]:
    yield "WEBVTT\n\n"
    for chunk in chunks:
        yield f"{_span(chunk, '.')}\n{html.escape(_one_line(chunk), quote=False)}\n\n"


def _one_line(chunk: TranscriptChunk) -> str:
    """Return a chunk's text without line breaks, since an empty line would end its cue."""
    return " ".join(chunk.text.split())


def _span(chunk: TranscriptChunk, decimal_mark: str) -> str:
    return " --> ".join(_clock(seconds, decimal_mark) for seconds in chunk.timestamp)


def _clock(seconds: float, decimal_mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"
