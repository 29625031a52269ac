"""The base class of the built-in processors."""

from collections.abc import Mapping, Sequence
from typing import Any

from batchyard.authoring import Context, Processor, Request
from batchyard.engines.interface import Tensors


class BuiltinProcessor(Processor):
    """A processor for a Hugging Face checkpoint.

    Its constructor reads only small configuration files, which is all that the postprocess stage needs.
    Whatever is slow to load, such as a tokenizer, is loaded by `warm`. Only one thread calls it.
    """

    def __init__(self, context: Context, trusted: bool) -> None:
        super().__init__(context)
        self.trusted = trusted
        """Whether the checkpoint's own code may run."""

    def warm(self) -> None:
        """Load what `preprocess` needs, so that the first request does not wait for it."""
        raise NotImplementedError

    def preprocess_block(self, requests: Sequence[Request]) -> Sequence[Tensors] | None:
        """Return what `preprocess` would for each request, or None if one call would be no faster.

        The requests have the same parameters. If this raises, the worker calls `preprocess` on new copies.
        """
        return None

    def postprocess_block(
        self, parameters: Mapping[str, Any], outputs: Sequence[Tensors]
    ) -> Sequence[Any] | None:
        """Return what `postprocess` would for each item's outputs, or None if one call would be no faster."""
        return None

    def for_older_stages(self, tensors: Tensors) -> Tensors:
        """Convert what `preprocess` returned to the form that an infer process of release 0.1.0 takes."""
        return tensors
