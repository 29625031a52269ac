"""The base class of the built-in processors."""

from batchyard.authoring import Context, Processor


class BuiltinProcessor(Processor):
    """A processor for a Hugging Face checkpoint.

    Its constructor reads only small configuration files, which is all that the postprocess stage needs.
    Whatever is slow to load, such as a tokenizer, is loaded by `warm`. A worker calls it for one item at a
    time.
    """

    def __init__(self, context: Context, trusted: bool) -> None:
        super().__init__(context)
        self.trusted = trusted
        """Whether the checkpoint's own code may run."""

    def warm(self) -> None:
        """Load what `preprocess` needs, so that the first request does not wait for it."""
        raise NotImplementedError
