"""Splits an MP3 into runs of frames that libsndfile reads to their end.

libsndfile stops at the length that a file's first frame implies, and at a change of rate. So the frames are
counted here, and each run gets a first frame that does not understate it.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from batchyard.tasks.media.audio_containers import AudioPart, damage_at, mixed_formats, without_padding
from batchyard.tasks.media.audio_tags import after_tags, without_tags
from batchyard.tasks.media.file_formats import format_of

_RATES = {3: (44_100, 48_000, 32_000), 2: (22_050, 24_000, 16_000), 0: (11_025, 12_000, 8000)}
"""The sample rates of each version, by its code in the header: 3 is MPEG-1, 2 MPEG-2, and 0 MPEG-2.5."""
_LOW_BIT_RATES = 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160
_LAYERS = {
    (True, 1): (384, tuple(range(32, 449, 32))),
    (True, 2): (1152, (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384)),
    (True, 3): (1152, (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)),
    (False, 1): (384, (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256)),
    (False, 2): (1152, _LOW_BIT_RATES),
    (False, 3): (576, _LOW_BIT_RATES),
}
"""The samples in a frame and the bit rates in kbit/s, by whether the version is MPEG-1, and by layer."""

_CANDIDATE = re.compile(rb"\xff(?=[\xe2-\xff][\x10-\xeb])|ID3[\x02-\x04]\0")
_MAX_CANDIDATES = 10_000
_XING = re.compile(rb"(?:.{13}|.{21}|.{36})(?:Xing|Info)\0\0\0.(....)", re.DOTALL)
_TAG = re.compile(rb"TAG|APETAGEX|LYRICSBEGIN")
_ADTS = re.compile(rb"\xff[\xf0\xf1\xf8\xf9].(...)", re.DOTALL)
_LONGEST_FRAME = 1441
TAIL_BYTES = 8192
"""Room for a few frames."""


class _FrameHeader(NamedTuple):
    size: int
    samples: int
    kind: tuple[int, int, bool]
    """The layer, the sample rate, and whether it is mono. A decoder needs these to stay the same."""


def _all_headers() -> Iterator[tuple[int, _FrameHeader]]:
    """Yield each valid header, after the bits of its four bytes that `_header_at` looks at."""
    for version, layer, rate_index, padding, mode in product(_RATES, (1, 2, 3), range(3), (0, 1), range(4)):
        samples, bit_rates = _LAYERS[version == 3, layer]
        rate, slot = _RATES[version][rate_index], 4 if layer == 1 else 1
        for index, bit_rate in enumerate(bit_rates, 1):
            size = (samples * bit_rate * 125 // rate // slot + padding) * slot
            bits = version << 19 | (4 - layer) << 17 | index << 12 | rate_index << 10 | padding << 9
            yield 0xFFE00000 | bits | mode << 6, _FrameHeader(size, samples, (layer, rate, mode == 3))


_HEADERS = dict(_all_headers())


def _header_at(data: bytes, at: int) -> _FrameHeader | None:
    return _HEADERS.get(int.from_bytes(data[at : at + 4]) & 0xFFFEFEC0)


def has_mpeg_header(data: bytes) -> bool:
    return _header_at(data, 0) is not None or data.startswith(b"ID3")


def _starts_frames(data: bytes, at: int = 0) -> bool:
    """Return whether frames begin here. One header can occur by chance, so this looks for four in a row."""
    first = _header_at(data, at)
    for count in range(4):
        header = _header_at(data, at)
        if not first or not header or header.kind != first.kind:
            return False
        at += header.size
        if count and at == len(data):
            break
    return True


def _starts_adts(data: bytes, at: int) -> bool:
    """Return whether four frames of raw AAC begin here. Each header has its frame's size in 13 bits."""
    for _ in range(4):
        if not (header := _ADTS.match(data, at)):
            return False
        at += max(int.from_bytes(header[1]) >> 5 & 0x1FFF, 1)
    return True


def starts_mp3_or_aac(data: bytes, at: int = 0) -> bool:
    """Return whether an MP3 or a raw AAC file begins here. Neither has a signature to be split at."""
    at = after_tags(data, at)
    return _starts_frames(data, at) or _starts_adts(data, at)


def ends_in_mp3_or_aac(data: bytes) -> bool:
    """Return whether the data ends with frames of MP3 or raw AAC."""
    tail = data[-TAIL_BYTES:]
    return any(starts_mp3_or_aac(tail, each.start()) for each in _CANDIDATE.finditer(tail))


def is_cut_from_a_stream(data: bytes) -> bool:
    """Return whether the data is an MP3 that begins in the middle of a frame, and so has no signature."""
    candidates = _CANDIDATE.finditer(data, 0, 2 * _LONGEST_FRAME)
    return any(_starts_frames(data, each.start()) for each in candidates)


@dataclass
class _FrameRun:
    """Frames of one kind that belong to one recording."""

    header: _FrameHeader
    xing: bytes = b""
    """The frame that gives the recording's length, if there is one. It holds no sound."""
    count: int = 0
    frames: bytearray = field(default_factory=bytearray)

    @property
    def is_complete(self) -> bool:
        declared = _XING.match(self.xing)
        return declared is not None and int.from_bytes(declared[1]) == self.count

    def as_part(self) -> AudioPart:
        if self.is_complete:  # The Xing frame also says how much the encoder added at each end.
            return AudioPart(self.xing + self.frames)
        # With no Xing frame, the length is estimated from the first frame's size. So put a silent frame
        # of the lowest bit rate first, which makes the estimate too long.
        first = self.frames
        silent = bytes([first[0], first[1] | 1, first[2] & 0x0C | 0x10, first[3]])
        header = _header_at(silent, 0) or self.header
        return AudioPart(silent.ljust(header.size, b"\0") + self.frames, skip=header.samples)


def mpeg_parts(data: bytes) -> Iterator[AudioPart]:
    """Yield each recording in an MP3, or nothing if it has no frames. Raises InvalidInput at damage."""
    run, end, size = None, 0, _LONGEST_FRAME
    for gap, at, header in _frames(data):
        frame = data[at : at + header.size]
        is_xing = _XING.match(frame) is not None
        if gap:
            is_between_files = is_xing and (not run or run.is_complete)
            _check_gap(gap, end, max(size, header.size), is_between_files)
        end, size = at + header.size, header.size
        if not run or is_xing or header.kind != run.header.kind:
            if run and run.count:
                yield run.as_part()
            run = _FrameRun(header, frame if is_xing else b"")
        if not is_xing:
            run.frames += frame
            run.count += 1
    if run and run.count:
        rest = without_padding(data[after_tags(data, end) :])
        _check_gap(rest, end, (_header_at(rest, 0) or header).size, run.is_complete)
        yield run.as_part()


def _check_gap(gap: bytes, at: int, frame_size: int, is_between_files: bool) -> None:
    """Raise InvalidInput if bytes that are not frames may hold sound, or may have replaced some.

    Tags are harmless, and so are the one or two frames that a cut leaves broken.
    """
    untagged = without_tags(gap)
    if len(untagged) <= 2 * frame_size:
        return
    is_file = format_of(untagged) == "audio" and not _header_at(untagged, 0)
    if len(untagged) > _LONGEST_FRAME and (is_file or ends_in_mp3_or_aac(untagged)):
        raise mixed_formats()
    if not is_between_files and not _TAG.search(gap, 0, 2 * frame_size):
        raise damage_at(at)


def _frames(data: bytes) -> Iterator[tuple[bytes, int, _FrameHeader]]:
    """Yield each whole frame's position and header, after the bytes before it that are not an ID3v2 tag."""
    at, gap = 0, bytearray()
    is_after_tag, has_frames = True, False
    for _ in range(_MAX_CANDIDATES):
        if not (found := _CANDIDATE.search(data, at)):
            return
        skipped, at = data[at : found.start()], found.start()
        gap += skipped.lstrip(b"\0") if is_after_tag else skipped  # Taggers leave padding.
        is_after_tag = found[0] != b"\xff"
        if is_after_tag:
            at = max(after_tags(data, at), found.end())
        elif _starts_frames(data, at) and (first := _header_at(data, at)):
            has_frames = True
            while (header := _header_at(data, at)) and header.kind == first.kind:
                if at + header.size > len(data):
                    return
                yield bytes(gap), at, header
                at += header.size
                gap.clear()
        else:
            gap.append(data[at])
            at += 1
    if has_frames:
        raise damage_at(at)
