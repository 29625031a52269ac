"""The base class of the built-in processors."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from batchyard.authoring import Context, Processor, Request
from batchyard.engines.interface import Tensors
from batchyard.errors import InvalidInput, LoadError
from batchyard.tasks.base.batching import PER_TOKEN, READY_ANSWER
from batchyard.tasks.checkpoints.objections import find_objection
from batchyard.tasks.checkpoints.parts import Part, require_files


class BuiltinProcessor(Processor):
    """A processor for a Hugging Face checkpoint.

    Its constructor reads only small configuration files, which is all that the postprocess stage needs.
    Whatever is slow to load, such as a tokenizer, is loaded by `warm`. Only one thread calls it.
    """

    parts: ClassVar[tuple[Part, ...]] = ()
    """The parts that the checkpoint must have files for. One that lacks them fails its check."""
    takes_prompts: ClassVar[bool] = False
    """Whether it uses the spec's `prompts`, which are in `context.options` under that name."""

    def __init__(self, context: Context, trusted: bool) -> None:
        super().__init__(context)
        if context.options.get("prompts") and not self.takes_prompts:
            raise LoadError("spec.prompts applies only to text embedders and rerankers: leave it out")
        for part in self.parts:
            require_files(part, context.path)
        self.trusted = trusted
        """Whether the checkpoint's own code may run."""

    @classmethod
    def objection(cls, path: Path, trusted: bool) -> str | None:
        """Return what this implementation does not understand in a checkpoint, or None if there is nothing.

        Detection then takes the task's next implementation. If there is none, this one serves, and reports
        the objection. So raise LoadError for anything that is known to make the answer wrong. Every stage
        must decide alike: read only configuration, since the workers have no weights, and import no library.
        This checks the files that transformers reads, and a subclass adds what only its task cannot do.
        """
        return find_objection(path, trusted)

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
        if (
            PER_TOKEN in tensors or READY_ANSWER in tensors
        ):  # It would pool the first, and fail on the second.
            raise InvalidInput("this route can be used once the pool has finished its upgrade")
        return tensors
