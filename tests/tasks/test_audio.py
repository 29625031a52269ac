"""Tests the decoding of audio, and Whisper's features, parameters and segments."""

import base64
import io
import random
from contextlib import suppress
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
import transformers

from batchyard import Context, InvalidInput, Request
from batchyard.errors import LoadError
from batchyard.tasks.audio.whisper import WhisperProcessor
from batchyard.tasks.audio.whisper_segments import split_segments
from batchyard.tasks.media import decode_audio
from batchyard.tasks.media.decode_audio import read_audio
from tests.checkpoints import photo
from tests.published import WHISPER, folder

RATE = 16_000


def tone(rate, seconds=1.0):
    return (0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)).astype(np.float32)


def saved(samples, rate, format="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=format)
    return file.getvalue()


def muxed(container, codec, rate):
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.stack([tone(rate)] * 2), "fltp", "stereo")
        frame.sample_rate = rate
        output.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def assert_is_the_tone(samples):
    middle = samples[4000:12_000]
    assert len(samples) == pytest.approx(RATE, rel=0.15) and samples.dtype == np.float32
    assert np.abs(np.fft.rfft(middle)).argmax() * RATE / len(middle) == 440
    assert middle.std() == pytest.approx(0.5 / 2**0.5, rel=0.1)


@pytest.mark.parametrize(
    ("format", "subtype", "rate", "channels"),
    [
        ("WAV", "PCM_16", 16_000, 1),
        ("WAV", "PCM_U8", 11_025, 1),
        ("WAV", "PCM_24", 96_000, 6),
        ("WAV", "FLOAT", 44_101, 2),
        ("WAV", "ULAW", 8000, 1),
        ("RF64", None, 48_000, 2),
        ("FLAC", None, 44_100, 2),
        ("MP3", None, 22_050, 1),
        ("MP3", None, 44_100, 2),
        ("OGG", "VORBIS", 32_000, 2),
        ("OGG", "OPUS", 48_000, 1),
        ("AIFF", None, 44_100, 1),
        ("CAF", None, 44_100, 1),
        ("AU", None, 8000, 1),
    ],
)
def test_common_formats_are_read_at_any_rate(format, subtype, rate, channels):
    assert_is_the_tone(read_audio(saved(np.stack([tone(rate)] * channels, 1), rate, format, subtype), RATE))


@pytest.mark.parametrize(
    "kind", [("ipod", "aac", 44_100), ("adts", "aac", 44_100), ("webm", "libopus", 48_000)]
)
def test_what_phones_and_browsers_record_takes_the_ffmpeg_extra(kind, monkeypatch):
    assert_is_the_tone(read_audio(muxed(*kind), RATE))
    monkeypatch.setattr(decode_audio, "find_spec", lambda _: None)
    with pytest.raises(InvalidInput, match=r"`packages: \[av\]`"):
        read_audio(muxed(*kind), RATE)


def test_base64_a_data_url_and_a_wav_of_unknown_length_are_read():
    wav = saved(tone(RATE), RATE)
    piped = wav[:4] + b"\xff" * 4 + wav[8:40] + b"\xff" * 4 + wav[44:]
    text = base64.b64encode(wav).decode()
    for sent in (text, f"data:audio/webm;codecs=opus;base64,{text}", piped):
        assert_is_the_tone(read_audio(sent, RATE))


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        (b"", "the input is empty: send audio"),
        ({"a": 1}, "cannot take an object"),
        ("hello there!", "takes audio, not text"),
        ("https://example.com/a.wav", "does not fetch URLs"),
        ("speech.wav", "a file's name"),
        (photo(), "not a JPEG file"),
        (saved(tone(RATE), RATE)[:30], "damaged"),
        (saved(tone(RATE, 0), RATE), "no samples"),
        (saved(np.array([0, np.nan]), 1000, subtype="FLOAT"), "not numbers"),
        (saved(np.zeros(40), 1), "has 1 samples a second"),
        (saved(np.zeros(3_601_000), 1000, "FLAC"), "may last 60 minutes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_audio_is_told_why(sent, message):
    with pytest.raises(InvalidInput, match=message):
        read_audio(sent, 1000)


def test_a_whisper_with_no_generation_config_is_told_what_to_add(tmp_path):
    for name in ("config.json", "preprocessor_config.json", "tokenizer.json"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(LoadError, match="copy that of the Whisper model"):
        WhisperProcessor(Context(tmp_path), False)


def test_a_damaged_file_gives_samples_or_a_refusal():
    chance, read = random.Random(0), 0
    files = [saved(tone(RATE, 0.3), RATE, each) for each in ("WAV", "FLAC", "MP3", "OGG")]
    for file in [*files, muxed("ipod", "aac", RATE), muxed("webm", "libopus", 48_000)] * 15:
        damaged = bytearray(file)
        for _ in range(3):
            damaged[chance.randrange(chance.choice([60, len(file)]))] = chance.randrange(256)
        with suppress(InvalidInput):
            assert np.isfinite(read_audio(bytes(damaged), RATE)).all()
            read += 1
    assert 0 < read < 90


@pytest.fixture(scope="module")
def whisper():
    return WhisperProcessor(Context(Path(folder(WHISPER))), False)


@pytest.mark.parametrize("seconds", [250.003, 120.001])
def test_a_long_recording_gets_the_features_that_it_would_in_one_piece(whisper, seconds):
    loudness = np.geomspace(1e-7, 0.3, int(RATE * seconds))
    noise = (np.random.default_rng(0).standard_normal(len(loudness)) * loudness).astype(np.float32)
    extract = transformers.AutoFeatureExtractor.from_pretrained(folder(WHISPER))
    expected = extract(noise, sampling_rate=RATE, truncation=False, padding="longest")["input_features"][0]
    found = whisper.preprocess(Request(saved(noise, RATE, subtype="FLOAT")))["recording"]
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"language": "klingon"}, "does not know the language 'klingon'"),
        ({"task": "sing"}, "task must be one of"),
        ({"num_beams": 11}, "10 at most"),
        ({"return_timestamps": "word"}, "true or false"),
        ({"prompt": ["a"]}, "prompt must be a string"),
        ({"temperature": 0.5, "num_beams": 2}, "num_beams must be 1"),
    ],
)
def test_whisper_refuses_what_it_cannot_do(whisper, parameters, message):
    with pytest.raises(InvalidInput, match=message):
        whisper.preprocess(Request(saved(tone(RATE), RATE), parameters))


@pytest.mark.parametrize(
    ("tokens", "segments", "done"),
    [
        ([1, 2], [([1, 2], 0, 3000)], 3000),
        ([100, 1, 150, 150, 2, 200], [([1], 0, 100), ([2], 100, 200)], 3000),
        ([100, 1, 150, 160, 2], [([1], 0, 100)], 100),
        ([100, 100], [([], 0, 0)], 3000),
    ],
)
def test_a_segment_that_its_window_cut_off_is_transcribed_again_and_a_window_always_moves_on(
    tokens, segments, done
):
    assert split_segments(tokens, 100, 3000) == (segments, done)
