"""The base of the built-in processors."""

from batchyard.authoring import Context, Processor


class BuiltinProcessor(Processor):
    """Reads only configuration when it is made, because the postprocess stage needs no more."""

    def __init__(self, context: Context, trusted: bool) -> None:
        super().__init__(context)
        self.trusted = trusted
        """Whether the checkpoint's own code may run."""

    def warm(self) -> None:
        """Loads what `preprocess` needs, so that the first request does not wait for it."""
        raise NotImplementedError
