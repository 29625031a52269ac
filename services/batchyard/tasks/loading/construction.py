"""Builds the processor and the model of a revision that has been downloaded."""

import copy
from collections.abc import Callable
from functools import partial

from batchyard.authoring import Context, Model, Processor
from batchyard.engines.device_choice import choose_device
from batchyard.engines.selection import EngineConfig
from batchyard.settings import Settings
from batchyard.tasks.base.processor import BuiltinProcessor
from batchyard.tasks.custom import classes
from batchyard.tasks.custom.raw import RawProcessor
from batchyard.tasks.detection import DetectedTask
from batchyard.tasks.finetunes.encoder import OPEN_ENCODERS, SharedEncoder
from batchyard.tasks.finetunes.model import FineTuneModel
from batchyard.tasks.loading.configs import encoder_config_for, engine_config_for
from batchyard.tasks.loading.download import FetchedRevision
from batchyard.tasks.loading.folders import (
    builtin_processor,
)


def load_processor(fetched: FetchedRevision) -> Processor:
    revision, path = fetched.revision, fetched.path
    if revision.is_raw and revision.custom:
        return RawProcessor(Context(path))
    if custom := revision.custom:
        processor = classes.find_class(
            custom.processor_class, Processor, fetched.code_path or path, revision.id
        )
        return processor(Context(path, "cpu", copy.deepcopy(custom.options)))
    return builtin_processor(revision, _task_of(fetched), path)


def warm(processor: Processor) -> None:
    """Load what `preprocess` needs. The postprocess stage skips this, so it never imports torch."""
    if isinstance(processor, BuiltinProcessor):
        processor.warm()


def model_factory(fetched: FetchedRevision, settings: Settings) -> Callable[[], Model]:
    """Import the model's code, and return a function that loads its weights.

    The two steps are separate so that the caller can measure the memory of the weights alone.
    """
    revision, path = fetched.revision, fetched.path
    device = choose_device(settings.device, revision.engine)
    if custom := revision.custom:
        model = classes.find_class(custom.model_class, Model, fetched.code_path or path, revision.id)
        return partial(model, Context(path, device, copy.deepcopy(custom.options)))
    if fetched.member and fetched.base:
        engine_config = encoder_config_for(revision, fetched.member, device, settings)
        if not OPEN_ENCODERS.find(fetched.base.id):
            SharedEncoder.import_libraries(engine_config)
        return partial(_load_member, fetched, engine_config)
    task = _task_of(fetched)
    engine_config = engine_config_for(revision, task.model, path, device, settings)
    task.model.import_libraries(engine_config)
    return partial(task.model, engine_config, revision.fixed_size)


def _load_member(fetched: FetchedRevision, engine_config: EngineConfig) -> Model:
    assert fetched.member and fetched.base
    model = FineTuneModel(fetched.member, fetched.base.id, engine_config, fetched.revision.fixed_size)
    fetched.release_if_read()
    return model


def _task_of(fetched: FetchedRevision) -> DetectedTask:
    assert fetched.task, "only a custom model is fetched without a task"
    return fetched.task
