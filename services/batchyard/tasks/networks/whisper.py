"""Whisper's decoding of one window from each of several recordings."""

from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForSpeechSeq2Seq, LogitsProcessorList, StoppingCriteriaList

from batchyard.engines.interface import Tensors
from batchyard.tasks.audio.whisper_config import (
    DEFAULT_BEAMS,
    DEFAULT_NEW_TOKENS,
    DecodingOptions,
    window_frames,
)
from batchyard.tasks.audio.whisper_limits import is_runaway
from batchyard.tasks.networks.pausable import PausableCall, pause_point
from batchyard.tasks.networks.pretrained import load_config, load_pretrained

_SAMPLE_TOKENS = 4
_MAX_MARKERS = 4
"""A window begins with at most its start, its language, its task, and whether it has timestamps."""

_Outputs = dict[str, torch.Tensor]


class _RunawayCriterion:
    """Ends each window of a call whose likeliest text has run away. It is called after each decoder step.

    A beam search gives several rows for each window, the likeliest first. They all end together, since
    otherwise a slight variation of the loop would take its place.
    """

    def __init__(self, milliseconds: list[int], wordless: NDArray[Any]) -> None:
        self._seconds, self._wordless = [each / 1000 for each in milliseconds], wordless
        self.prompt_length = 0
        self.ended_at: dict[int, int] = {}
        """How many tokens a window had when it was ended, by its position in the call."""

    def __call__(self, ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        pause_point()
        self.prompt_length = self.prompt_length or ids.shape[1] - 1
        rows = len(ids) // len(self._seconds)
        for window, tokens in enumerate(ids[::rows, self.prompt_length :].cpu().numpy()):
            if window not in self.ended_at and is_runaway(tokens, self._seconds[window], self._wordless):
                self.ended_at[window] = len(tokens)
        return torch.tensor([row // rows in self.ended_at for row in range(len(ids))], device=ids.device)


class WhisperNetwork(torch.nn.Module):
    """Generates with transformers, in calls that pause often. The engine's lock guards the paused calls."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model: Any = model
        config = model.generation_config
        markers = getattr(config, "lang_to_id", {}) | getattr(config, "task_to_id", {})
        self.names = {token: name for name, token in markers.items()}
        if config.max_length is None and config.max_new_tokens is None:
            config.max_new_tokens = DEFAULT_NEW_TOKENS
        # Paused calls would share a static cache, and would use up `max_time` while others run.
        config.cache_implementation = config.max_time = None
        config.num_return_sequences, config.return_dict_in_generate = 1, False
        self._calls: dict[int, tuple[PausableCall[_Outputs], int]] = {}
        """Each call whose outputs have not been returned, with the number of its beams, oldest first."""
        for layer in model.get_encoder().layers:
            layer.register_forward_hook(lambda *_: pause_point())

    def forward(
        self,
        call_id: torch.Tensor | None = None,
        max_beams: torch.Tensor | None = None,
        cancel: torch.Tensor | None = None,
        **inputs: torch.Tensor,
    ) -> _Outputs:
        """Return what `_generate` does, or nothing if the call has paused.

        Pass the same `call_id` with no inputs to resume it, or with `cancel` to end it, even if it has
        failed. A call with no id does not pause. A paused call keeps its cache, so a new one begins only when
        it and the unfinished ones have at most `max_beams` between them.
        """
        if call_id is None:
            return self._generate(**inputs)
        key = int(call_id)
        if cancel is not None:
            if key in self._calls:
                self._calls.pop(key)[0].cancel()
            return {}
        if inputs:
            beams = len(inputs["features"]) * DecodingOptions(*inputs["options"].tolist()).beams
            self._calls[key] = PausableCall(partial(self._generate, **inputs)), beams
        if max_beams is not None and (earlier := self._call_in_the_way(key, int(max_beams))):
            earlier.run_slice()  # Only waiting could last forever, as nothing else need resume that call.
            return {}
        if outputs := self._calls[key][0].advance():
            del self._calls[key]
        return outputs or {}

    def _call_in_the_way(self, key: int, max_beams: int) -> PausableCall[_Outputs] | None:
        """Return the oldest unfinished call, if those before this one leave no room for it."""
        before = takewhile(lambda each: each != key, self._calls)
        earlier = [
            (call, beams) for call, beams in map(self._calls.__getitem__, before) if not call.is_finished
        ]
        needed = self._calls[key][1] + sum(beams for _, beams in earlier)
        return earlier[0][0] if earlier and needed > max_beams else None

    @torch.inference_mode()
    def _generate(
        self,
        features: torch.Tensor,
        options: torch.Tensor,
        context: torch.Tensor,
        markers: torch.Tensor,
        milliseconds: torch.Tensor,
        wordless: torch.Tensor,
        max_new_tokens: torch.Tensor | None = None,
    ) -> _Outputs:
        """Return each window's markers, its new tokens, and whether a limit ended it before the model did.

        The decoder begins with `context`, the text before the windows, and then `markers`. If those are
        empty, transformers chooses them. `milliseconds` is the length of each window's sound.
        The output `scores` holds each step's highest score, which shows an overflow that tokens would hide.
        """
        language, task, timestamps, beams, millitemperature = DecodingOptions(*options.tolist())
        criterion, highest = _RunawayCriterion(milliseconds.tolist(), wordless.cpu().numpy()), []

        def note_highest(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            highest.append(scores.amax())
            return scores

        arguments = self._start_arguments(context, markers, len(features))
        if millitemperature:
            arguments["temperature"] = millitemperature / 1000
        if max_new_tokens is not None:
            arguments["max_new_tokens"] = int(max_new_tokens)
        ids = self.model.generate(
            features,
            language=self.names.get(language),
            task=self.names.get(task),
            return_timestamps=bool(timestamps),
            num_beams=beams,
            use_cache=True,
            force_unique_generate_call=True,
            logits_processor=LogitsProcessorList([note_highest]),
            stopping_criteria=StoppingCriteriaList([criterion]),
            **arguments,
        )
        tokens = ids[:, criterion.prompt_length :]
        was_cut = [self._was_cut(row, criterion.ended_at.get(at)) for at, row in enumerate(tokens.tolist())]
        return {
            "markers": ids[:, len(context) : criterion.prompt_length],
            "tokens": tokens,
            "was_cut": torch.tensor(was_cut),
            "scores": torch.stack(highest),
        }

    def _start_arguments(self, context: torch.Tensor, markers: torch.Tensor, windows: int) -> dict[str, Any]:
        """Return the arguments of `generate` that set the decoder's first tokens, and leave room for them."""
        arguments: dict[str, Any] = {}
        if len(markers):
            arguments["decoder_input_ids"] = torch.cat([context, markers]).repeat(windows, 1)
        elif len(context):
            arguments["prompt_ids"] = context
        if len(context) and (limit := self.model.generation_config.max_new_tokens):
            room = self.model.config.max_target_positions - len(context) - _MAX_MARKERS
            arguments["max_new_tokens"] = min(limit, room)
        return arguments

    def _was_cut(self, tokens: list[int], ended_at: int | None) -> bool:
        """Return whether the text lasts until its limit. What follows that limit is only padding."""
        config = self.model.generation_config
        last = tokens[min(ended_at or len(tokens), len(tokens)) - 1]
        return not np.min(config.eos_token_id) <= last <= config.no_timestamps_token_id


def load(path: Path, trusted: bool, precision: str) -> dict[str, torch.nn.Module]:
    return {"speech": WhisperNetwork(load_pretrained(AutoModelForSpeechSeq2Seq, path, trusted, precision))}


def samples(path: Path, trusted: bool) -> dict[str, list[Tensors]]:
    """Return one window of noise, of which only the first few tokens are generated."""
    shape = 1, load_config(path, trusted).num_mel_bins, window_frames(path)
    sample = {
        "features": np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32),
        "options": np.array(DecodingOptions(language=0, task=0, timestamps=0, beams=DEFAULT_BEAMS)),
        "context": np.zeros(0, np.int64),
        "markers": np.zeros(0, np.int64),
        "milliseconds": np.zeros(1, np.int64),
        "wordless": np.zeros(0, np.int64),
        "max_new_tokens": np.array(_SAMPLE_TOKENS),
    }
    return {"speech": [sample]}
