"""Speech recognition with Whisper, which transcribes 30 s at a time and reports how far it got."""

import itertools
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchyard.authoring import Context, Item, Request
from batchyard.engines.interface import Tensors
from batchyard.engines.selection import EngineConfig
from batchyard.errors import InvalidInput
from batchyard.messages import TRUNCATED
from batchyard.tasks.audio.speech_recognition import AudioProcessor
from batchyard.tasks.audio.whisper_config import (
    DEFAULT_BEAMS,
    MAX_BEAMS,
    DecodingOptions,
    beam_bytes,
    read_generation,
    unapplied_setting,
    window_frames,
)
from batchyard.tasks.audio.whisper_segments import Transcription
from batchyard.tasks.base.network_model import NetworkModel
from batchyard.tasks.base.parameters import check_names, read_choice, read_count, read_flag, read_fraction
from batchyard.tasks.checkpoints.config import read_config
from batchyard.tasks.checkpoints.parts import load_part
from batchyard.tasks.media.decode_audio import Samples

MAX_CACHE_BYTES = 12 * 2**30
"""The most attention cache that a model's unfinished calls may need. With it, large-v3 fits a 24 GB card."""
_MAX_PROMPT_CHARACTERS = 8192
"""More than Whisper reads of a prompt's end. Cutting the rest early bounds the time to tokenise it."""
_PARAMETERS = (
    "language",
    "task",
    "prompt",
    "temperature",
    "num_beams",
    "return_timestamps",
    "return_details",
)


class WhisperProcessor(AudioProcessor):
    def __init__(self, context: Context, trusted: bool) -> None:
        super().__init__(context, trusted)
        self._config, self._window_frames = read_generation(context.path), window_frames(context.path)

    @classmethod
    def objection(cls, path: Path, trusted: bool) -> str | None:
        general = super().objection(path, trusted)  # Either check may raise, so both must run.
        return unapplied_setting(path) or general

    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        parameters = request.parameters
        check_names(parameters, _PARAMETERS)
        millitemperature = round(1000 * (read_fraction(parameters, "temperature") or 0))
        beams = self._beams(read_count(parameters, "num_beams"), samples=millitemperature > 0)
        language, task = self._language(parameters.get("language")), self._task(parameters)
        timestamps, prompt = self._wants_timestamps(request), _read_prompt(parameters.get("prompt"))
        features = self._spectrogram(self.read_samples(request))
        # Only timestamps show where the next window starts.
        is_long = features.shape[1] > self._window_frames
        options = DecodingOptions(language, task, timestamps or is_long, beams, millitemperature)
        # A different tensor name gives long recordings their own queue, so they delay no short clip.
        tensors = {"recording" if is_long else "clip": features, "options": np.array(options, np.int32)}
        return tensors | {"prompt": np.frombuffer(prompt, np.uint8)} if prompt else tensors

    def for_older_stages(self, tensors: Tensors) -> Tensors:
        if "prompt" in tensors or DecodingOptions(*tensors["options"].tolist()).millitemperature:
            raise InvalidInput("prompt and temperature can be used once the pool has finished its upgrade")
        return tensors | {"options": tensors["options"][:-1]}

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        texts, times = outputs["texts"].tolist(), outputs["times"].round(2)
        if outputs.get("truncated"):
            request.state[TRUNCATED] = True
        answer: dict[str, object] = {"text": "".join(texts)}
        if (duration := request.state.get("duration")) is not None:
            language = outputs["language"].item() if "language" in outputs else None
            answer |= {"language": language or None, "duration": duration}
            times = times.clip(max=duration)  # A segment may end in the silence that pads its window.
        if self._wants_timestamps(request):
            spans = zip(texts, times.tolist(), strict=True)
            answer["chunks"] = [{"text": text, "timestamp": span} for text, span in spans]
        return answer

    def _wants_timestamps(self, request: Request) -> bool:
        """As in transformers' pipeline, a request cannot turn off what the checkpoint turns on."""
        asked = [read_flag(request.parameters, name) for name in ("return_timestamps", "return_details")]
        return any(asked) or bool(self._config.get("return_timestamps"))

    def _beams(self, asked: int | None, *, samples: bool) -> int:
        if samples and asked not in (None, 1):
            raise InvalidInput("a temperature above 0 samples one text, so num_beams must be 1")
        beams: int = 1 if samples else asked or self._config.get("num_beams") or DEFAULT_BEAMS
        if beams > MAX_BEAMS:
            raise InvalidInput(f"num_beams may be {MAX_BEAMS} at most")
        return beams

    def _task(self, parameters: Mapping[str, Any]) -> int:
        """Return the token id of the task, or 0 to let the model choose."""
        tasks = self._config.get("task_to_id") or {}
        if not tasks and parameters.get("task") == "translate":
            raise InvalidInput("this model has no task translate: it knows only English")
        return int(tasks.get(read_choice(parameters, "task", tasks), 0))

    def _language(self, name: object) -> int:
        """Return the token id of a language's name or code, or 0 to let the model choose."""
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        known = self._config.get("lang_to_id") or {}
        code = TO_LANGUAGE_CODE.get(str(name).lower(), str(name).lower())
        if name is None or (not known and code == "en"):
            return 0
        if f"<|{code}|>" not in known:
            advice = "give a code such as en, or a name such as english" if known else "it knows only English"
            raise InvalidInput(f"this model does not know the language {str(name)[:40]!r}: {advice}")
        return int(known[f"<|{code}|>"])

    def _spectrogram(self, samples: Samples) -> Samples:
        """Compute the spectrogram. A long one is made in overlapping parts, which takes far less memory."""
        extract, rate, hop = self.features, self.features.sampling_rate, self.features.hop_length
        if len(samples) <= extract.n_samples:
            return np.asarray(extract(samples, sampling_rate=rate)["input_features"][0])
        parts, length, margin = [], 4 * extract.n_samples, 10 * hop
        for at in range(0, len(samples), length):
            start = max(at - margin, 0)
            part = samples[start : at + length + margin]
            extracted = extract(part, sampling_rate=rate, truncation=False, padding="longest")
            frames = extracted["input_features"][0]
            parts.append(frames[:, (at - start) // hop :][:, : length // hop])
        whole: Samples = np.hstack(parts)
        return whole.clip(whole.max() - 2)  # Whisper's floor lies 80 dB below the loudest value.


def _read_prompt(prompt: object) -> bytes:
    """Return the end of a prompt as UTF-8, after the space with which Whisper begins a text."""
    if not isinstance(prompt, str | None):
        raise InvalidInput("prompt must be a string")
    text = (prompt or "").strip()[-_MAX_PROMPT_CHARACTERS:]
    return f" {text}".encode(errors="replace") if text else b""


class WhisperModel(NetworkModel):
    """Transcribes a few windows in each call. A call takes many steps, so it never holds the device long."""

    networks = "batchyard.tasks.networks.whisper"
    is_exportable = False
    takes_onnx_weights = False

    def __init__(self, engine_config: EngineConfig, fixed_size: bool) -> None:
        path = engine_config.recipe.path
        generation, config = read_generation(path), read_config(path / "config.json")
        self._tokenizer = load_part("tokenizer", path, engine_config.recipe.trusted)
        self._window_frames = window_frames(path)
        self._first_special_token = int(np.min(generation["eos_token_id"]))
        self._first_timestamp = generation["no_timestamps_token_id"] + 1
        self._languages = _language_names(generation.get("lang_to_id") or {})
        self._wordless = _wordless_tokens(self._tokenizer, self._first_special_token)
        self._history_marker = (
            generation.get("prev_sot_token_id") or (generation.get("suppress_tokens") or [0, 0])[-2]
        )
        self._history_length = config.get("max_target_positions", 448) // 2 - 1
        self._uses_history = bool(generation.get("condition_on_prev_tokens"))
        super().__init__(engine_config, fixed_size)
        self._beam_bytes = beam_bytes(config, self._selector.precision)
        self._call_ids = itertools.count()
        self._beams_in_use: dict[int, int] = {}
        """The beams of each unfinished call, by its id. A paused call keeps its cache."""

    @property
    def _max_beams(self) -> int:
        return MAX_CACHE_BYTES // self._beam_bytes

    def runs_in_steps(self, names: Collection[str]) -> bool:
        return True

    def steps(self, batch: Sequence[Item]) -> Iterator[list[Tensors | None]]:
        """Transcribe one window of a few items after another, starting with the least advanced item."""
        transcriptions = [
            Transcription(item, self._window_frames, self._first_timestamp, self._prompt_tokens(item))
            for item in batch
        ]
        while waiting := [each for each in transcriptions if each.frames_left > 0 and not each.item.ended]:
            call = self._next_call(waiting)
            outputs = yield from self._generate(call, len(batch))
            if outputs is None:
                continue
            for row, each in enumerate(call):
                self._add_window(
                    each, {name: outputs[name][row] for name in ("markers", "tokens", "was_cut")}
                )
            yield [
                self._answer(each) if each in call and each.frames_left <= 0 else None
                for each in transcriptions
            ]

    def _next_call(self, waiting: list[Transcription]) -> list[Transcription]:
        waiting.sort(key=lambda each: each.frame)
        key, beams = self._call_key(waiting[0]), waiting[0].options.beams
        free_beams = self._max_beams - sum(self._beams_in_use.copy().values())
        max_windows = min(self.limits.windows, max(free_beams // beams, 1))
        return [each for each in waiting if self._call_key(each) == key][:max_windows]

    def _call_key(self, transcription: Transcription) -> object:
        """Return what must be equal for windows to share a call."""
        return transcription.options, transcription.markers, self._context(transcription)

    def _prompt_tokens(self, item: Item) -> list[int]:
        if "prompt" not in item:
            return []
        tokens = self._tokenizer.encode(item["prompt"].tobytes().decode(), add_special_tokens=False)
        # A prompt is only text, so markers such as <|translate|> and timestamps are dropped from it.
        return [each for each in tokens if each < self._first_special_token]

    def _context(self, transcription: Transcription) -> list[int]:
        """Return the tokens that go before the next window's markers: the prompt, and any earlier text."""
        has_history = self._uses_history and transcription.markers
        if not (has_history or transcription.prompt):
            return []
        earlier = transcription.prompt + (transcription.history if has_history else [])
        return [*filter(None, [self._history_marker]), *earlier[-self._history_length :]]

    def _generate(
        self, call: list[Transcription], batch_size: int
    ) -> Generator[list[Tensors | None], None, Tensors | None]:
        """Yield an empty step at each pause. Return the network's outputs, or None if all callers left."""
        call_id, options = next(self._call_ids), call[0].options
        resume = {"call_id": np.array(call_id), "max_beams": np.array(self._max_beams)}
        inputs = {
            "features": np.stack([each.window for each in call]),
            "options": np.array(options),
            "context": np.array(self._context(call[0]), np.int64),
            "markers": np.array(call[0].markers, np.int64),
            "milliseconds": np.array([round(1000 * each.sounding_seconds) for each in call]),
            "wordless": self._wordless,
        }
        self._beams_in_use[call_id] = len(call) * options.beams
        outputs: Tensors = {}
        try:
            outputs = self.run_network("speech", inputs | resume)
            while not outputs:
                yield [None] * batch_size
                if all(each.item.ended for each in call):
                    return None
                outputs = self.run_network("speech", resume)
            return outputs
        finally:
            del self._beams_in_use[call_id]
            if not outputs:
                self.run_network("speech", resume | {"cancel": np.array(True)})

    def _add_window(self, transcription: Transcription, outputs: Tensors) -> None:
        if not transcription.markers:
            transcription.markers = outputs["markers"].tolist()
            # Naming the language saves detecting it again in each later window.
            language = next((each for each in transcription.markers if each in self._languages), 0)
            transcription.options = transcription.options._replace(language=language)
        special = range(self._first_special_token, self._first_timestamp)
        tokens = [each for each in outputs["tokens"].tolist() if each not in special]
        transcription.add_window(tokens, bool(outputs["was_cut"]))

    def _answer(self, transcription: Transcription) -> Tensors:
        segments = [each for each in transcription.segments if each[0]]
        language = self._languages.get(transcription.options.language, "") if self._languages else "english"
        return {
            "language": np.array(language, object),
            "texts": np.array([self._tokenizer.decode(words) for words, _, _ in segments], object),
            "times": np.array([span for _, *span in segments], np.float64).reshape(-1, 2),
            "truncated": np.array(transcription.is_truncated),
        }


def _language_names(tokens: Mapping[str, int]) -> dict[int, str]:
    """Return the English name of each language by its token's id, or its code if it is not Whisper's own."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    codes = {id: token.strip("<|>") for token, id in tokens.items()}
    return {id: LANGUAGES.get(code, code) for id, code in codes.items()}


def _wordless_tokens(tokenizer: Any, count: int) -> NDArray[np.int64]:
    """Return the ids of the tokens that have no letter or digit. A part of a character may be of a letter."""
    pieces = tokenizer.convert_ids_to_tokens(range(count))
    texts = (tokenizer.convert_tokens_to_string([each or ""]) for each in pieces)
    return np.flatnonzero([not any(each.isalnum() or each == "\ufffd" for each in text) for text in texts])
