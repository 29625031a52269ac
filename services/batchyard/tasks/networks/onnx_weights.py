"""Lets a checkpoint's ONNX graph stand in for the transformers model that it was exported from."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.utils import ModelOutput

from batchyard.engines.onnx.runtime import new_session
from batchyard.errors import InvalidInput, LoadError
from batchyard.system import hardware
from batchyard.tasks.checkpoints.config import as_load_error, count_positions

_DTYPES = {
    "tensor(int64)": np.int64,
    "tensor(int32)": np.int32,
    "tensor(bool)": np.bool_,
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
}
_SENT = {"input_ids", "attention_mask", "pixel_values", "pixel_mask", "input_values"}
_DERIVED = {"token_type_ids", "position_ids"}
"""The inputs that transformers makes up if they are left out, and that a graph demands."""
_CLASS_TOKEN_TYPES = ("dinov2", "dinov2_with_registers")
"""The image encoders whose `pooler_output` is just the first row of `last_hidden_state`."""


class OnnxWeights(torch.nn.Module):
    """Takes a transformers model's arguments, and returns its outputs by their names."""

    dtype = torch.float32

    def __init__(self, graph: Path, config: Any, auto_class: str) -> None:
        """Raises LoadError unless the graph computes what a model of `auto_class` would."""
        super().__init__()
        self.config = config
        stated = config.to_dict()  # RoBERTa and its relatives count positions from 2.
        self._first_position = max(
            (stated.get("max_position_embeddings") or 0) - (count_positions(stated) or 0), 0
        )
        with as_load_error(graph.name):
            self._session = new_session(graph, min(torch.get_num_threads(), hardware.usable_cpus()))
        self._inputs = {each.name: _DTYPES.get(each.type) for each in self._session.get_inputs()}
        # sentence-transformers' exports have a name of their own for the encoder's output.
        self._outputs = {
            "last_hidden_state" if each.name == "token_embeddings" else each.name: each.name
            for each in self._session.get_outputs()
        }
        # With no modules.json, only the graph knows how a text is pooled.
        has_modules = any((folder / "modules.json").exists() for folder in graph.parents[:2])
        self.is_pooled = "sentence_embedding" in self._outputs and not has_modules
        if self.is_pooled:
            self._outputs = {"last_hidden_state": "sentence_embedding"}
        if fault := self._input_fault() or self._output_fault(auto_class):
            raise LoadError(f"{graph.name} {fault}: serve the repository that it was exported from")
        if "last_hidden_state" in self._outputs:  # It must be the first, as it is in transformers.
            self._outputs = {"last_hidden_state": self._outputs["last_hidden_state"]} | self._outputs

    def forward(self, pixel_mask: torch.Tensor | None = None, **arguments: Any) -> Any:
        """`pixel_mask` is named because a network looks for it in the signature."""
        if (ids := arguments.get("input_ids")) is not None:
            positions = (torch.arange(ids.shape[1]) + self._first_position).expand_as(ids)
            arguments = {"token_type_ids": torch.zeros_like(ids), "position_ids": positions} | arguments
            if "token_type_ids" not in self._inputs and arguments["token_type_ids"].any():
                raise InvalidInput("the model's graph cannot tell two texts apart: send a single text")
        if "pixel_mask" in self._inputs:
            arguments["pixel_mask"] = self._pixel_mask(arguments["pixel_values"], pixel_mask)
        inputs = {name: arguments[name].numpy().astype(dtype) for name, dtype in self._inputs.items()}
        results = [torch.from_numpy(each) for each in self._session.run(list(self._outputs.values()), inputs)]
        if self.is_pooled:  # Every token gets the text's vector, so that pooling leaves it as it is.
            results = [results[0][:, None].expand(-1, arguments["input_ids"].shape[1], -1)]
        return ModelOutput(dict(zip(self._outputs, results, strict=True)))

    def _pixel_mask(self, images: torch.Tensor, given: torch.Tensor | None) -> torch.Tensor:
        """Return the mask in the size that the graph takes. A detector scales it to its features anyway."""
        mask = torch.ones_like(images[:, 0]) if given is None else given.float()
        (shape,) = (each.shape[1:] for each in self._session.get_inputs() if each.name == "pixel_mask")
        is_fixed = all(isinstance(size, int) for size in shape)
        return torch.nn.functional.interpolate(mask[:, None], shape)[:, 0] if is_fixed else mask

    def _input_fault(self) -> str | None:
        for each in self._session.get_inputs():
            if each.name not in _SENT | _DERIVED or not self._inputs[each.name]:
                return f"needs the input {each.name}, which this task does not make"
            varying = each.shape[:1] if each.name.startswith("pixel_") else each.shape
            if any(isinstance(size, int) for size in varying):
                return f"takes {each.name} only in the shape {each.shape}"
        if "input_ids" in self._inputs and "attention_mask" not in self._inputs:
            return "takes no attention_mask, so padding would change its answers"
        return None

    def _output_fault(self, auto_class: str) -> str | None:
        head = auto_class.removeprefix("AutoModel").removeprefix("ForTextEncoding")
        if not head and "pixel_values" in self._inputs and self.config.model_type not in _CLASS_TOKEN_TYPES:
            return None if "pooler_output" in self._outputs else "does not return pooler_output"
        if not head:
            return None if "last_hidden_state" in self._outputs else "does not return last_hidden_state"
        # Every head calls its output logits, so only the architecture tells which one the graph has.
        if not any(head in name for name in self.config.architectures or ()):
            return f"was not exported from a model {head}"
        needed = {"ForQuestionAnswering": "start_logits"}.get(head, "logits")
        return None if needed in self._outputs else f"does not return {needed}"
