"""Tests the limits on Whisper's generation, its pauses, and the settings that a checkpoint gives it."""

import contextlib
import gc
import json
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import soundfile
import transformers

from batchyard import Item, Request
from batchyard.errors import InvalidInput, LoadError
from batchyard.messages import TRUNCATED
from batchyard.settings import Settings
from batchyard.tasks import loading
from batchyard.tasks.audio import whisper
from batchyard.tasks.audio.ctc import CtcProcessor
from batchyard.tasks.audio.whisper_limits import count_sounding_frames, is_runaway
from batchyard.tasks.audio.whisper_segments import Transcription
from batchyard.tasks.networks import pausable
from tests.checkpoints import Pipeline, no_files, revision_of, write_json
from tests.published import LONG_SPEECH, SHORT_SPEECH, WAV2VEC, WHISPER, folder
from tests.tasks.test_audio import RATE, saved, tone
from tests.tasks.test_safeguards import tiny_ctc, tiny_whisper

TONE = saved(0.1 * np.sin(np.arange(2 * RATE) / 10), RATE)
NO_TOKENS = np.zeros(0, np.int64)


class CountingWhisper(Pipeline):
    """Counts the decoder's steps."""

    def __init__(self, checkpoint, settings):
        super().__init__(Path(checkpoint), settings)
        self.decoder_steps = 0
        self.network = self.model._selector.engine.networks["speech"]
        self.network.model.get_decoder().register_forward_hook(self._count)

    def _count(self, *_):
        self.decoder_steps += 1

    def item(self, file, **parameters):
        self.decoder_steps = 0
        return Item(self.before.preprocess(Request(file, parameters)))

    def finish(self, outputs):
        """Return an item's text, and whether it is reported as truncated."""
        request = Request(None)
        return self.after.postprocess(request, outputs)["text"], TRUNCATED in request.state


def edited(checkpoint, path, file="generation_config.json", **changes):
    for each in Path(checkpoint).iterdir():
        if each.name != file:
            (path / each.name).symlink_to(each)
    config = json.loads((Path(checkpoint) / file).read_text()) | changes
    write_json(path / file, {name: value for name, value in config.items() if value is not None})
    return path


def decoder_starts(model):
    """Return a list to which the tokens that begin each window are added."""

    def note(_, __, arguments):
        if arguments["input_ids"].shape[1] > 1:
            seen.append(arguments["input_ids"].tolist())

    seen = []
    model.get_decoder().register_forward_pre_hook(note, with_kwargs=True)
    return seen


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    settings = Settings(cache_dir=tmp_path_factory.mktemp("cache"), device="cpu", threads=1)
    return CountingWhisper(folder(WHISPER), settings)


@pytest.fixture(scope="module")
def babbler(tmp_path_factory):
    """Return a checkpoint with random weights, which neither repeats itself nor stops."""
    checkpoint = tiny_whisper(tmp_path_factory.mktemp("tiny"))
    changes = {"max_length": 448, "no_repeat_ngram_size": 1, "suppress_tokens": list(range(50257, 51865))}
    return edited(checkpoint, tmp_path_factory.mktemp("babbler"), num_beams=1, **changes)


def test_a_tone_ends_after_a_few_dots_and_speech_beside_it_is_whole(real):
    speech = SHORT_SPEECH.read_bytes()
    outputs = real.model.predict([real.item(each) for each in (TONE, speech)])
    assert real.decoder_steps <= 40
    (dots, was_cut), said = map(real.finish, outputs)
    assert set(dots) == set(" .") and was_cut
    assert said == (real.one(speech)["text"], False)


def test_each_clip_of_a_batch_has_a_budget_that_follows_its_length(babbler, settings):
    ours, noise = CountingWhisper(babbler, settings), np.random.default_rng(0).uniform(-1, 1, RATE)
    items = [ours.item(saved(samples, RATE)) for samples in (noise[: RATE // 4], noise)]
    (short, short_was_cut), (long, long_was_cut) = map(ours.finish, ours.model.predict(items))
    assert ours.decoder_steps == pytest.approx(32 + 64, abs=4)
    assert len(short) < 0.7 * len(long) and short_was_cut and long_was_cut
    assert ours.one(saved(noise[: RATE // 4], RATE))["text"] == short


@pytest.mark.parametrize(
    "sentence",
    [
        "မင်္ဂလာပါ ဒီနေ့ ရာသီဥတု အရမ်းကောင်းပါတယ်",
        "നമസ്കാരം, ഇന്ന് കാലാവസ്ഥ വളരെ നല്ലതാണ്",
        "გამარჯობა, დღეს ძალიან კარგი ამინდია",
        "今天天气很好，我们一起去公园散步吧",  # noqa: RUF001
        "No, no, no, no, no, no, no, no, no, no, no, no. 1, 2, 3... 100,000,000!",
    ],
)
def test_speech_at_twenty_characters_a_second_meets_no_limit(real, sentence):
    tokens = np.array(real.model._tokenizer.encode(sentence * 3, add_special_tokens=False))
    seconds = 3 * len(sentence) / 20
    lengths = range(1, len(tokens) + 1)
    assert not any(is_runaway(tokens[:each], seconds, real.model._wordless) for each in lengths)


@pytest.mark.parametrize(("seconds", "unit", "repeats"), [(2, [7], 24), (2, [7, 8, 9], 24), (30, [7, 8], 48)])
def test_a_loop_ends_when_it_has_repeated_more_often_than_a_speaker_would(seconds, unit, repeats):
    looping = [1, 2, 3, *unit * repeats]
    texts = looping, looping[:-1], [*looping[:-1], 4]
    assert [is_runaway(np.array(each), seconds, NO_TOKENS) for each in texts] == [True, False, False]


@pytest.mark.parametrize("beams", [1, 10])
def test_no_other_beam_carries_on_a_loop(babbler, tmp_path_factory, settings, beams):
    changes = {"no_repeat_ngram_size": None, "sequence_bias": [[[2000], 3.0]]}
    ours = CountingWhisper(edited(babbler, tmp_path_factory.mktemp("edited"), **changes), settings)
    (outputs,) = ours.model.predict([ours.item(saved(tone(RATE, 10), RATE), num_beams=beams)])
    assert ours.decoder_steps == 1 + 48
    assert ours.finish(outputs) == (ours.model._tokenizer.decode([2000] * 48), True)


def test_a_pause_counts_as_sound_and_the_padding_does_not(real):
    samples = np.concatenate([tone(RATE), np.zeros(3 * RATE), tone(RATE)])
    assert count_sounding_frames(real.item(saved(samples, RATE))["clip"]) == pytest.approx(500, abs=3)
    assert count_sounding_frames(real.item(saved(np.zeros(RATE), RATE))["clip"]) == 0


def test_windows_that_barely_advance_are_limited_and_the_answer_says_so():
    item = Item({"recording": np.zeros((1, 360_000), np.float32), "options": np.array([0, 0, 1, 10])})
    transcription, windows = Transcription(item, window_frames=3000, first_timestamp=100), 0
    while transcription.frames_left > 0:
        transcription.add_window([100, 1, 101, 101, 2], was_cut=False)
        windows += 1
    assert windows <= 8 + 3600 / 5 + 1 and transcription.is_truncated
    assert transcription.segments[-1][0] == [2]


def test_a_window_that_was_cut_is_not_truncated_if_the_next_one_covers_the_rest():
    item = Item({"recording": np.zeros((1, 6000), np.float32), "options": np.array([0, 0, 1, 1])})
    transcription = Transcription(item, window_frames=3000, first_timestamp=100)
    transcription.add_window([100, 1, 600, 600, 2], was_cut=True)
    assert (transcription.frame, transcription.is_truncated) == (1000, False)


def test_a_window_takes_many_steps_and_other_requests_run_between_them(babbler, settings):
    ours, speech = CountingWhisper(babbler, settings), saved(tone(RATE, 0.1), RATE)
    alone = [ours.one(each)["text"] for each in (TONE, speech)]
    counts, between = [], None
    for step in ours.model.steps([ours.item(TONE)]):
        counts.append(ours.decoder_steps)
        if len(counts) == 3:
            between = ours.one(speech)["text"]
        ours.decoder_steps, last = 0, step[0]
    assert sum(counts) > 150 and max(counts) <= pausable.SLICE_POINTS + 1
    assert [ours.finish(last)[0], between] == alone


@pytest.mark.parametrize("how", ["cancelled", "closed"])
def test_generation_stops_in_the_middle_of_a_window_when_its_caller_leaves(babbler, settings, how):
    ours = CountingWhisper(babbler, settings)
    item = ours.item(TONE)
    steps = ours.model.steps([item])
    assert next(steps) == [None]
    (thread,) = [each for each in threading.enumerate() if each.name == "pausable"]
    before = ours.decoder_steps
    if how == "closed":
        steps.close()
    else:
        item.ended = True
        assert list(steps) == []
    thread.join(60)
    assert not thread.is_alive() and ours.decoder_steps == before and not ours.network._calls


def test_paused_calls_share_the_limit_on_the_cache(babbler, settings, monkeypatch):
    ours = CountingWhisper(babbler, settings)
    monkeypatch.setattr(whisper, "MAX_CACHE_BYTES", 5 * ours.model._beam_bytes)
    batches = [ours.model.steps([ours.item(TONE) for _ in range(3)]) for _ in range(3)]
    for each in batches:
        next(each)
    assert list(ours.model._beams_in_use.values()) == [3, 2, 1]
    for each in batches:
        each.close()
    assert not ours.model._beams_in_use


def test_a_call_with_no_room_for_its_cache_first_finishes_an_earlier_one(babbler, settings, monkeypatch):
    ours = CountingWhisper(babbler, settings)
    monkeypatch.setattr(whisper, "MAX_CACHE_BYTES", ours.model._beam_bytes)
    files = [saved(tone(RATE, seconds), RATE) for seconds in (0.5, 0.1)]
    alone, lengths = [ours.one(each)["text"] for each in files], []

    def note_length(_, __, outputs):
        if outputs.past_key_values is not None:
            lengths.append(outputs.past_key_values.get_seq_length())

    first, second = (ours.model.steps([ours.item(each)]) for each in files)
    ours.network.model.get_decoder().register_forward_hook(note_length)
    while not lengths or lengths[-1] < 8:
        next(first)
    reached, lengths[:] = lengths[-1], []
    (later,), (earlier,) = list(second)[-1], list(first)[-1]
    assert lengths[0] == reached + 1 and max(lengths) > 60
    assert [ours.finish(each)[0] for each in (earlier, later)] == alone


def test_a_failed_call_frees_its_tensors_without_the_garbage_collector(request):
    def fail():
        cache = np.zeros(1)
        caches.append(weakref.ref(cache))
        raise MemoryError

    caches = []
    gc.disable()
    request.addfinalizer(gc.enable)
    with contextlib.suppress(MemoryError):
        pausable.PausableCall(fail).advance()
    assert caches[0]() is None


def test_onnx_weights_are_refused_at_the_check(babbler, tmp_path, settings):
    (copy := tmp_path / "model").mkdir()
    (edited(babbler, copy) / "model.safetensors").unlink()
    (copy / "model.onnx").write_bytes(b"x")
    with pytest.raises(LoadError, match="only ONNX weights"):
        loading.resolve(revision_of(copy), settings, no_files)


def test_an_error_in_a_paused_call_reaches_its_caller():
    def fail():
        for _ in range(pausable.SLICE_POINTS):
            pausable.pause_point()
        raise MemoryError

    call = pausable.PausableCall(fail)
    assert call.advance() is None
    with pytest.raises(MemoryError):
        while call.advance() is None:
            pass


@pytest.mark.parametrize(
    ("recording", "changes", "prompt"),
    [
        (LONG_SPEECH, {"condition_on_prev_tokens": True, "forced_decoder_ids": None}, None),
        (LONG_SPEECH, {"condition_on_prev_tokens": True, "forced_decoder_ids": None}, "A talk."),
        (LONG_SPEECH, {}, "A talk."),
        (SHORT_SPEECH, {"max_length": None, "language": "german", "return_dict_in_generate": True}, None),
    ],
    ids=["history", "history and prompt", "prompt", "language"],
)
def test_a_checkpoints_generation_settings_are_obeyed_as_by_the_pipeline(
    tmp_path_factory, settings, recording, changes, prompt
):
    changes = changes | {"num_beams": 1, "return_timestamps": True}
    checkpoint = edited(folder(WHISPER), tmp_path_factory.mktemp("edited"), **changes)
    theirs = transformers.pipeline("automatic-speech-recognition", str(checkpoint), device="cpu")
    ours = CountingWhisper(checkpoint, settings)
    prompts = decoder_starts(theirs.model), decoder_starts(ours.network.model)
    options = {"prompt_ids": theirs.tokenizer.get_prompt_ids(prompt, return_tensors="pt")} if prompt else {}
    expected = theirs(soundfile.read(recording, dtype="float32")[0], generate_kwargs=options)
    found = ours.one(recording.read_bytes(), prompt=prompt)
    assert found["text"] == expected["text"]
    if not (prompt and changes.get("condition_on_prev_tokens")):  # There the pipeline merges two segments.
        assert [each["text"] for each in found["chunks"]] == [each["text"] for each in expected["chunks"]]
    assert prompts[0] and prompts[1] == prompts[0]


def test_only_the_end_of_a_long_prompt_is_read_and_only_as_text(babbler, tmp_path_factory, settings):
    ours = CountingWhisper(edited(babbler, tmp_path_factory.mktemp("edited"), max_length=None), settings)
    starts = decoder_starts(ours.network.model)
    ours.one(saved(tone(RATE, 0.1), RATE), prompt="one " * 5000 + "two<|translate|>")
    ((start,),) = starts
    expected = f"<|startofprev|>{' one' * 222} two<|startoftranscript|>"
    assert ours.model._tokenizer.decode(start[:225]) == expected


def test_clips_in_one_batch_keep_their_own_prompts_and_temperatures(babbler, settings):
    ours, clip = CountingWhisper(babbler, settings), saved(tone(RATE, 0.1), RATE)
    cases = [{}, {"prompt": "Cats."}, {"temperature": 1}, {"temperature": 1}]
    outputs = ours.model.predict([ours.item(clip, **each) for each in cases])
    texts = [ours.finish(each)[0] for each in outputs]
    assert texts[:2] == [ours.one(clip, **each)["text"] for each in cases[:2]]
    assert len({texts[0], *texts[2:]}) == 3


def test_details_give_the_language_and_end_with_the_recording(real):
    found = real.one(saved(tone(RATE, 0.1), RATE), language="de", num_beams=1, return_details=True)
    assert (found["language"], found["duration"]) == ("german", 0.1)
    assert found["chunks"][-1]["timestamp"][1] == 0.1


def test_an_older_infer_stage_gets_no_option_that_it_would_ignore(real):
    assert len(real.before.for_older_stages(real.item(TONE))["options"]) == 4
    for parameters in ({"prompt": "a"}, {"temperature": 0.5}):
        with pytest.raises(InvalidInput, match="upgrade"):
            real.before.for_older_stages(real.item(TONE, **parameters))


def test_a_ctc_model_knows_only_the_duration(tmp_path, settings):
    ours = Pipeline(tiny_ctc(tmp_path), settings)
    assert ours.one(TONE, return_details=True) == ours.one(TONE) | {"duration": 2}
    with pytest.raises(InvalidInput, match="return_timestamps needs a Whisper model"):
        ours.one(TONE, return_timestamps=True)


def test_a_checkpoint_with_no_length_generates_as_much_as_the_pipeline(babbler, tmp_path_factory, settings):
    checkpoint = edited(babbler, tmp_path_factory.mktemp("edited"), max_length=None)
    theirs = transformers.pipeline("automatic-speech-recognition", str(checkpoint), device="cpu")
    ours, samples = CountingWhisper(checkpoint, settings), tone(RATE, 10)
    assert ours.one(saved(samples, RATE, subtype="FLOAT")) == theirs(samples)
    assert ours.decoder_steps == 1 + 256


def test_a_checkpoint_that_was_tuned_for_shorter_windows_equals_the_pipeline(babbler, tmp_path, settings):
    checkpoint = tmp_path / "short"
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig.from_pretrained(babbler, max_source_positions=500)
    )
    model.generation_config = transformers.GenerationConfig.from_pretrained(babbler, max_length=12)
    extractor = transformers.WhisperFeatureExtractor(chunk_length=10)
    model.save_pretrained(checkpoint)
    transformers.WhisperProcessor(
        extractor, transformers.AutoTokenizer.from_pretrained(babbler)
    ).save_pretrained(checkpoint)
    theirs = transformers.pipeline("automatic-speech-recognition", str(checkpoint), device="cpu")
    assert Pipeline(checkpoint, settings).one(saved(tone(RATE), RATE, subtype="FLOAT")) == theirs(tone(RATE))


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        ("generation_config.json", "logprob_threshold", -1.0),
        ("generation_config.json", "no_speech_threshold", 0.6),
        ("preprocessor_config.json", "chunk_length", 10),
        ("preprocessor_config.json", "hop_length", 320),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_refused_by_name(babbler, tmp_path, file, name, value):
    with pytest.raises(LoadError, match=name):
        whisper.WhisperProcessor.objection(edited(babbler, tmp_path, file, **{name: value}), False)


def test_a_setting_that_is_not_applied_is_reported(babbler, tmp_path):
    assert whisper.WhisperProcessor.objection(Path(folder(WHISPER)), False) is None
    assert "max_time" in whisper.WhisperProcessor.objection(edited(babbler, tmp_path, max_time=5), False)
    (tmp_path / "ctc").mkdir()
    with_ngrams = {"processor_class": "Wav2Vec2ProcessorWithLM"}
    edited(folder(WAV2VEC), tmp_path / "ctc", "preprocessor_config.json", **with_ngrams)
    assert "language model is not used" in CtcProcessor.objection(tmp_path / "ctc", False)
