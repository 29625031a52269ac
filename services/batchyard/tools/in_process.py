"""Runs a model's three steps in this process, without a server."""

import copy
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from batchyard.authoring import Item, Request
from batchyard.errors import SetupError
from batchyard.local import process_specs
from batchyard.local.planner import LocalModelPlan, LocalPlan
from batchyard.local.watcher import ResourceWatcher
from batchyard.packages import installation
from batchyard.registry.planning import pool_of
from batchyard.registry.revisions import revision_of
from batchyard.settings import Settings
from batchyard.stage.json_values import to_json
from batchyard.tasks import loading
from batchyard.tasks.base.model import BuiltinModel
from batchyard.tasks.base.processor import BuiltinProcessor
from batchyard.tasks.checked_model import CheckedModel
from batchyard.tensors.arrays import Tensors, as_tensors, pack, unpack

MAX_STREAM_STEPS = 10_000
"""The step at which a stream is cut off, because some are written to run until their caller leaves."""


@dataclass(frozen=True)
class Query:
    """One input, with its parameters."""

    inputs: Any
    parameters: Mapping[str, Any] = field(default_factory=dict)

    def request(self) -> Request:
        return Request(copy.deepcopy(self.inputs), copy.deepcopy(dict(self.parameters)))


class InProcessPipeline:
    """Runs preprocess, predict and postprocess for one model.

    Values pass between the steps as they do between real stages, as read-only tensors and as JSON. Preprocess
    and postprocess have separate processors, so code that relies on shared state fails here too.
    """

    def __init__(self, planned: LocalModelPlan, read_files: loading.ReadFiles, settings: Settings) -> None:
        spec = planned.spec
        draft = revision_of(planned.name, spec, planned.source or spec.source, planned.custom_source)
        resolved = loading.resolve(draft, settings, read_files)
        self._revision = revision_of(
            planned.name, spec, resolved.source, resolved.custom_source, resolved.task, resolved.base
        )
        self.fetched = loading.fetch(self._revision, settings, read_files, weights=True)
        self._preprocessor = loading.load_processor(self.fetched)
        self._postprocessor = loading.load_processor(self.fetched)
        loading.warm(self._preprocessor)
        self.model = loading.model_factory(self.fetched, settings)()
        self._checked = CheckedModel(self.model, self._revision)
        self.task, self.signature = resolved.task, self._checked.signature

    def run(self, queries: Sequence[Query]) -> list[Any]:
        """Return the answer to each query. A streaming model's answer is the list of its chunks."""
        requests = [query.request() for query in queries]
        results = self._predict(queries, [self._preprocessor.preprocess(each) for each in requests])
        answers = [
            [self._answer(query, request, outputs) for outputs in chunks]
            for query, request, chunks in zip(queries, requests, results, strict=True)
        ]
        return answers if self._checked.streaming else [chunks[0] for chunks in answers]

    def run_as_list(self, queries: Sequence[Query]) -> list[Any]:
        """Answer queries that have the same parameters as the workers answer the inputs of one request.

        A built-in processor has separate code for those, which handles them all in one call.
        """
        before, after = self._preprocessor, self._postprocessor
        if not (isinstance(before, BuiltinProcessor) and isinstance(after, BuiltinProcessor)):
            return self.run(queries)
        requests = [query.request() for query in queries]
        try:
            tensors = before.preprocess_block(requests)
        except Exception:  # A worker, too, then handles each input on its own.
            tensors = None
        if not tensors:
            return self.run(queries)
        outputs = [chunks[0] for chunks in self._predict(queries, tensors)]
        try:
            answers = after.postprocess_block(queries[0].parameters, outputs)
        except Exception:
            answers = None
        if not answers:
            return list(map(self._answer, queries, requests, outputs))
        return [_as_json(answer, "what postprocess returns") for answer in answers]

    def close(self) -> None:
        self.model.close()
        self.fetched.release()

    def _predict(self, queries: Sequence[Query], tensors: Sequence[object]) -> list[list[Tensors]]:
        """Return the outputs of each query. Only a stream has more than one set of them."""
        items = [
            self._checked.item(
                _round_trip(as_tensors(each, "preprocess")), copy.deepcopy(dict(query.parameters))
            )
            for query, each in zip(queries, tensors, strict=True)
        ]
        outputs: list[list[Tensors]] = [[] for _ in items]
        for batch in self._batches(items):
            for at, result in self._results([items[at] for at in batch]):
                outputs[batch[at]].append(_round_trip(self._checked.outputs(result)))
        return outputs

    def _batches(self, items: Sequence[Item]) -> Iterator[list[int]]:
        """Yield the positions of each batch's items. Only items with the same tensor names share a batch."""
        alike, max_batch = defaultdict(list), self._revision.max_batch
        for at, item in enumerate(items):
            alike[frozenset(item)].append(at)
        for group in alike.values():
            yield from (group[start : start + max_batch] for start in range(0, len(group), max_batch))

    def _results(self, batch: Sequence[Item]) -> Iterator[tuple[int, object]]:
        """Yield each result, or each chunk of a stream, with its item's position in the batch."""
        if isinstance(self.model, BuiltinModel) and self.model.runs_in_steps(batch[0]):
            for step in self._checked.steps(batch):
                yield from ((at, result) for at, result in enumerate(step) if result is not None)
            return
        if not self._checked.streaming:
            yield from enumerate(self._checked.predict(batch))
            return
        live = list(range(len(batch)))
        for number, step in enumerate(self._checked.steps(batch), 1):
            yield from ((at, step[at]) for at in live if step[at] is not None)
            if not (live := [at for at in live if not batch[at].ended]) or number == MAX_STREAM_STEPS:
                return

    def _answer(self, query: Query, original: Request, outputs: Tensors) -> Any:
        state = _as_json(original.state, "request.state")
        request = Request(None, copy.deepcopy(dict(query.parameters)), state)
        return _as_json(self._postprocessor.postprocess(request, outputs), "what postprocess returns")


def read_plan(target: str, settings: Settings) -> LocalPlan:
    """Read the models that a command line names. Raises SetupError."""
    if target.endswith(".py"):
        raise SetupError(f"{target}: give the YAML file that declares the model, and not its code")
    return ResourceWatcher([target], settings.claims_dir).plan


def prepare_model(target: str, name: str | None, settings: Settings) -> tuple[LocalPlan, LocalModelPlan]:
    """Find the model that a command line names, and install its pool's packages. Raises SetupError."""
    plan = read_plan(target, settings)
    planned = _choose_model(plan, name)
    if (pool := plan.pools.get(pool_of(planned.name, planned.spec).name)) and pool.spec.packages:
        variables = os.environ | process_specs.variables(pool)
        installation.activate(installation.install(pool.spec.packages, settings.cache_dir, variables))
    return plan, planned


def _choose_model(plan: LocalPlan, name: str | None) -> LocalModelPlan:
    models = [each for each in plan.models if name in (None, each.name, *each.spec.aliases)]
    if len(models) != 1:
        names = ", ".join(each.name for each in plan.models)
        raise SetupError(
            f"give --model with one of {names}" if names else "there is no InferenceModel to check"
        )
    if models[0].spec.config_maps and not (models[0].source or models[0].custom_source):
        raise SetupError(f"{models[0].name}: {models[0].obstacle}, and give their folder")
    return models[0]


def _as_json(value: object, what: str) -> Any:
    return msgspec.json.decode(to_json(value, what))


def _round_trip(tensors: Tensors) -> Tensors:
    """Serialise and deserialise tensors, as happens between stages."""
    layout, pieces = pack(tensors)
    return unpack(layout, b"".join(pieces))
