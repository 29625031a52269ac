"""Turns what a caller sent into mono samples at a model's rate. A recording is read whole, or refused."""

import io
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchyard.errors import InvalidInput
from batchyard.tasks.base.parameters import kind_of
from batchyard.tasks.media import audio_containers as containers
from batchyard.tasks.media import mpeg_frames
from batchyard.tasks.media.audio_containers import AudioPart
from batchyard.tasks.media.audio_tags import without_tags
from batchyard.tasks.media.base64_input import AUDIO, unwrap
from batchyard.tasks.media.file_formats import format_of
from batchyard.tasks.media.mpeg_frames import TAIL_BYTES, is_cut_from_a_stream

RATES = range(1000, 768_001)
MAX_SECONDS = 3600
MAX_SAMPLES = MAX_SECONDS * 48_000 * 2
"""The most samples over all channels. Silence at a high rate takes almost no room in a file."""
MAX_PARTS = 1000
"""The most files that a recording may be joined from. Each takes time to open, however short it is."""

_BLOCK = 2**17
_FORMATS = "audio", "video"
_CONTAINERS = "mov,matroska,ogg,aac,amr,asf,avi,wav,caf,mp3"
"""The formats that FFmpeg may read. Some others are playlists, which would make it open files and URLs."""

Samples = NDArray[np.float32]
Block = tuple[Samples, int]
"""An array of frames by channels, and its sample rate."""


def read_audio(sent: object, rate: int) -> Samples:
    """Return mono samples at `rate`, from bytes, base64 or a `data:` URL. Raises InvalidInput."""
    if not isinstance(sent, bytes | str):
        raise InvalidInput(f"this model cannot take {kind_of(sent)}: {AUDIO.how}")
    if isinstance(sent, bytes) and not format_of(sent) and is_cut_from_a_stream(sent):
        name, data = "audio", sent
    else:
        name, data = unwrap(sent, AUDIO)
    if name not in _FORMATS:
        raise InvalidInput(f"this model takes audio, not a {name} file: {AUDIO.how}")
    try:
        with closing(_decode(data)) as blocks:
            samples = _resampled(_within_limits(blocks), rate)
    except InvalidInput:
        raise
    except Exception as error:  # Each decoder raises its own exception types.
        reason = getattr(error, "error_string", None) or getattr(error, "strerror", None) or error
        raise InvalidInput(f"the audio is damaged, or of a kind that is not read: {reason}") from None
    if not len(samples):
        raise InvalidInput("the audio has no samples")
    if not np.isfinite(samples).all():
        raise InvalidInput("the audio is damaged: some of its samples are not numbers")
    return samples


def _within_limits(blocks: Iterator[Block]) -> Iterator[Block]:
    """Pass the blocks on, and stop the decoder as soon as it has produced too much."""
    seconds, count = 0.0, 0
    for block, rate in blocks:
        seconds += len(block) / rate
        count += block.size
        if seconds > MAX_SECONDS or count > MAX_SAMPLES:
            raise InvalidInput(
                f"the audio may last {MAX_SECONDS // 60} minutes, or less above 48 kHz in stereo"
                ": send it in parts"
            )
        if rate not in RATES:
            raise InvalidInput(f"the audio has {rate} samples a second: send 1,000 to 768,000")
        yield block, rate


def _resampled(blocks: Iterator[Block], rate: int) -> Samples:
    """Mix the blocks down to mono, and resample them. A file's rate may change partway through."""
    import soxr

    nothing = np.zeros(0, np.float32)
    parts = [nothing]
    for source_rate, same_rate in groupby(blocks, key=itemgetter(1)):
        monos = (block.mean(axis=1, dtype=np.float32) for block, _ in same_rate)
        if source_rate == rate:
            parts += monos
        else:
            resampler = soxr.ResampleStream(source_rate, rate, 1)
            parts += map(resampler.resample_chunk, monos)
            parts.append(resampler.resample_chunk(nothing, last=True))
    return np.concatenate(parts)


def _decode(data: bytes) -> Generator[Block]:
    for count, part in enumerate(_parts(data), 1):
        if count > MAX_PARTS:
            raise InvalidInput(f"the audio is joined from more than {MAX_PARTS:,} files: encode it as one")
        yield from _decode_part(part)


def _parts(data: bytes) -> Iterator[AudioPart]:
    """Yield the files that the data consists of, each in a form that a decoder reads to its end."""
    for each in containers.split_files(data):
        part, beyond = containers.with_true_length(without_tags(each))
        is_flac = part.data.startswith(containers.FLAC)  # Only its decoder can tell where it ends.
        if mpeg_frames.ends_in_mp3_or_aac(part.data) if is_flac else mpeg_frames.starts_mp3_or_aac(beyond):
            raise containers.mixed_formats()
        may_be_mpeg = mpeg_frames.has_mpeg_header(part.data) or format_of(part.data) not in _FORMATS
        runs = mpeg_frames.mpeg_parts(part.data) if may_be_mpeg else iter(())
        if part.data:
            yield next(runs, part)
            yield from runs


def _decode_part(part: AudioPart) -> Iterator[Block]:
    import soundfile

    class SequentialFile(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            """Stop soundfile from seeking after each read, which fails in a file of unknown length."""
            return False

    source = io.BytesIO(part.data)
    try:
        file = SequentialFile(source)
    except soundfile.LibsndfileError as error:
        if not find_spec("av"):
            raise InvalidInput(
                f"the audio cannot be read ({error.error_string.rstrip('.')}): send WAV, FLAC, MP3 or Ogg. "
                "For M4A, AAC and WebM, have the server's owner add `packages: [av]` to the model's pool"
            ) from None
        yield from _decode_with_ffmpeg(part.data)
        return
    with file:
        file.read(part.skip)
        yield from _blocks_of(file, part.declared_length)
        # libsndfile may still stop early: in an MP3 of a free bit rate, or at a FLAC's declared end.
        unread = containers.without_padding(part.data[source.tell() :])
        if file.format in ("MP3", "FLAC") and len(unread) > TAIL_BYTES:
            raise containers.damage_at(source.tell())


def _blocks_of(file: Any, declared_length: int) -> Iterator[Block]:
    """Yield a file's samples. An error is harmless if it comes after the declared length, and ends them."""
    import soundfile

    size, position = _BLOCK // file.channels, 0
    while True:
        left = declared_length - position
        try:
            block = file.read(left if 0 < left < size else size, "float32", always_2d=True)
        except soundfile.LibsndfileError:
            if 0 < declared_length == position == file.tell():
                return
            raise
        if not len(block):
            return
        position += len(block)
        yield block, file.samplerate


def _decode_with_ffmpeg(data: bytes) -> Iterator[Block]:
    import av

    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    with (
        _ffmpeg_errors() as errors,
        av.open(io.BytesIO(data), "r", container_options=options, metadata_errors="ignore") as container,
    ):
        frames = _frames_of(container, _only_track(container, data), data, errors)
        for _, alike in groupby(frames, lambda each: (each.format.name, each.layout.name, each.sample_rate)):
            to_floats = av.AudioResampler("flt")
            for frame in alike:
                for each in to_floats.resample(frame):
                    yield each.to_ndarray().reshape(each.samples, -1), each.sample_rate


def _only_track(container: Any, data: bytes) -> Any:
    """Return the file's sound track. Raises InvalidInput if the file has sound that is not in it."""
    tracks = [each for each in container.streams.audio if each.codec_context]
    if len(tracks) != 1:
        raise containers.several_tracks(len(tracks)) if tracks else InvalidInput("the file has no sound")
    if not tracks[0].codec_context.name.startswith("mp") and is_cut_from_a_stream(data[-TAIL_BYTES:]):
        raise containers.mixed_formats()
    return tracks[0]


def _frames_of(container: Any, track: Any, data: bytes, errors: list[tuple[int, str, str]]) -> Iterator[Any]:
    """Yield a track's frames. Only its last packet may be bad, as it is in a file that was cut short."""
    import av

    failed_at, end, errors_before_end = None, 0, 0
    for packet in container.demux(track):
        if packet.size and failed_at is not None:
            raise containers.damage_at(failed_at)
        if packet.size:
            end, errors_before_end = (packet.pos or 0) + packet.size, len(errors)
        try:
            yield from packet.decode()
        except av.FFmpegError:
            failed_at = packet.pos or 0
    # FFmpeg skips the damage in a Matroska file, and says so only in its log. It logs padding too.
    if containers.is_stray(data[end:]):
        errors = errors[:errors_before_end]
    complaints = [message for _, source, message in errors if source.startswith("matroska")]
    if damage := next((each for each in complaints if "ended prematurely" not in each), None):
        raise InvalidInput(f"the audio is damaged, so a part of it would be missing: {damage.strip()}")


@contextmanager
def _ffmpeg_errors() -> Iterator[list[tuple[int, str, str]]]:
    """Collect the level, the source and the text of each error that FFmpeg logs on this thread."""
    import av.logging

    level, skips_repeated = av.logging.get_level(), av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as errors:
            yield errors
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(skips_repeated)
