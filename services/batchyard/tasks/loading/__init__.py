"""Turns a revision into a processor or a model, whether it is built in or custom.

A stage takes these steps in order:

    resolution     `resolve` fixes a new spec's sources to one version, and finds its task.
    download       `fetch` downloads a revision's files.
    construction   `load_processor` and `model_factory` build its classes from those files.

`folders` and `configs` hold what the steps share. The infer stage also wraps each model in `CheckedModel`,
and calls `BuiltinModel` directly for what only built-in models have, such as steps.
"""

from batchyard.sources.config_map import ReadFiles
from batchyard.tasks.loading.construction import load_processor, model_factory, warm
from batchyard.tasks.loading.download import FetchedRevision, fetch
from batchyard.tasks.loading.resolution import resolve

__all__ = ["FetchedRevision", "ReadFiles", "fetch", "load_processor", "model_factory", "resolve", "warm"]
