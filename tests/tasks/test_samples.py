"""Tries each task's sample, and its comparison of answers, on a small checkpoint of that task."""

from contextlib import closing

import msgspec
import numpy as np
import pytest
import skops.io
import torch
from msgspec import UNSET
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression

from batchyard.errors import InvalidInput, ModelError
from batchyard.local.planner import LocalModelPlan
from batchyard.messages import Failure
from batchyard.resources.specs import parse_model
from batchyard.tasks.answer_comparison import count_agreeing
from batchyard.tasks.catalog import TASKS
from batchyard.tasks.examples import run_sample
from batchyard.tasks.samples import inputs_of, samples_for
from batchyard.tools.check_examples import ExampleChecker
from batchyard.tools.in_process import InProcessPipeline, Query
from tests.checkpoints import tiny_clip, tiny_encoder
from tests.differential.every_task import BUILDERS
from tests.published import WHISPER, pinned

ANSWERED = True, "The task's sample is answered.\n"


@pytest.fixture
def load(settings):
    def load(source, **spec):
        source = source if isinstance(source, str) else f"file://{source}"
        planned = LocalModelPlan(
            "tested", parse_model("tested", {"source": source, "engine": "torch"} | spec)
        )
        return closing(InProcessPipeline(planned, {}.__getitem__, settings))

    return load


@pytest.fixture
def verdict(capsys):
    def verdict(pipeline, **parameters):
        spec = parse_model("tested", {"source": "hf://any/model", "parameters": parameters})
        capsys.readouterr()
        return ExampleChecker(pipeline, spec).check_sample(), capsys.readouterr().err

    return verdict


def assert_rejects_a_misspelt_default(verdict, pipeline):
    has_passed, printed = verdict(pipeline, normalise=True)
    assert not has_passed and "unknown parameter 'normalise'" in printed


def sample_answer(pipeline):
    sample = samples_for(TASKS[pipeline.task], None)[0]
    low = {"threshold": 0.0} if "detection" in pipeline.task else {}  # Random weights are sure of no box.
    return msgspec.json.encode(pipeline.run([Query(inputs_of(sample), sample.parameters | low)])[0])


def change_weights(folder, change):
    torch.manual_seed(1)
    for file in folder.rglob("*.safetensors"):
        weights = {name: change(each) if each.ndim > 1 else each for name, each in load_file(file).items()}
        save_file(weights, file.with_suffix(".new"), {"format": "pt"})
        file.with_suffix(".new").replace(file)


@pytest.mark.parametrize(("task", "build"), BUILDERS, ids=[task for task, _ in BUILDERS])
def test_each_task(load, verdict, tmp_path, monkeypatch, task, build):
    with load(folder := build(tmp_path / "model"), task=task) as pipeline:
        assert verdict(pipeline) == ANSWERED
        assert_rejects_a_misspelt_default(verdict, pipeline)
        serving = [sample_answer(pipeline)]
        for method in ("predict", "steps"):
            monkeypatch.setattr(pipeline.model, method, lambda _: 1 / 0)
        has_passed, printed = verdict(pipeline)
        assert not has_passed and "500 model_error: ZeroDivisionError" in printed

    change_weights(folder, lambda each: each.half().to(each.dtype))
    with load(folder, task=task) as pipeline:
        # The space keeps equal answers from being recognised by their bytes.
        assert count_agreeing(task, serving, [sample_answer(pipeline) + b" "], is_packed=False) == 1


@pytest.mark.parametrize(
    "task", ["feature-extraction", "sparse-embedding", "fill-mask", "image-segmentation"]
)
def test_other_weights_disagree(load, tmp_path, task):
    with load(folder := dict(BUILDERS)[task](tmp_path / "model"), task=task) as pipeline:
        serving = [sample_answer(pipeline)]
    change_weights(folder, torch.randn_like)
    with load(folder, task=task) as pipeline:
        assert count_agreeing(task, serving, [sample_answer(pipeline)], is_packed=False) == 0


@pytest.mark.parametrize(("mask", "fits"), [("<mask>", True), ("[GAP]", False)])
def test_another_mask_token_is_no_fault(load, verdict, tmp_path, mask, fits):
    for file in tiny_encoder(tmp_path / "model", "BertForMaskedLM").glob("*.json"):
        file.write_text(file.read_text().replace("[MASK]", mask))
    with load(tmp_path / "model", task="fill-mask") as pipeline:
        has_passed, printed = verdict(pipeline, top_k=2)
        assert has_passed and ("does not fit" in printed) != fits
        assert_rejects_a_misspelt_default(verdict, pipeline)


@pytest.mark.parametrize(
    ("build", "task", "good", "bad"),
    [
        (tiny_encoder, "feature-extraction", {"dimensions": 4}, {"dimensions": 9999}),
        (tiny_encoder, "feature-extraction", {"prompt_name": None}, {"prompt_name": "passage"}),
        (
            dict(BUILDERS)["multi-vector-embedding"],
            "multi-vector-embedding",
            {"truncate": True},
            {"prompt_name": "passage"},
        ),
        (tiny_encoder, "feature-extraction", {}, {"candidate_labels": ["cat", "dog"]}),
        (tiny_clip, "feature-extraction", {"candidate_labels": ["a"]}, {"candidate_labels": "a"}),
        (tiny_clip, "feature-extraction", {"hypothesis_template": "a {}"}, {"hypothesis_template": "a"}),
        (tiny_clip, "zero-shot-image-classification", {"candidate_labels": None}, {"candidate_labels": []}),
    ],
)
def test_a_default_is_rejected_only_if_no_caller_could_use_it(
    load, verdict, tmp_path, build, task, good, bad
):
    with load(build(tmp_path / "model"), task=task) as pipeline:
        assert verdict(pipeline, **good) == ANSWERED
        assert not verdict(pipeline, **bad)[0]


def test_whisper_is_tried_in_its_default_language(load, verdict):
    with load(pinned(WHISPER)) as pipeline:
        assert verdict(pipeline, language="en", num_beams=1) == ANSWERED
        assert "does not know the language" in verdict(pipeline, language="klingon")[1]


def test_a_table_with_named_columns_gets_a_row_that_fits(load, verdict, tmp_path):
    import pandas

    rows = pandas.DataFrame(np.eye(2), columns=["input", "age"])
    skops.io.dump(LogisticRegression().fit(rows, ["no", "yes"]), tmp_path / "model.skops")
    with load(tmp_path / "model.skops") as pipeline:
        assert verdict(pipeline, probabilities=True) == ANSWERED
        assert_rejects_a_misspelt_default(verdict, pipeline)


@pytest.mark.parametrize(("width", "fits"), [(5, True), (300_000, False)])
def test_a_graph_gets_tensors_that_fit_unless_they_are_large(load, verdict, tmp_path, width, fits):
    graph = torch.export.export(torch.nn.Linear(width, 2), (torch.ones(1, width),))
    torch.export.save(graph, tmp_path / "model.pt2")
    with load(tmp_path / "model.pt2", trustRemoteCode=True) as pipeline:
        has_passed, printed = verdict(pipeline)
        assert has_passed and ("does not fit" in printed) != fits


ERROR, REFUSAL = Failure.of(ModelError("it broke")), Failure.of(InvalidInput("it does not fit"))


@pytest.mark.parametrize(
    ("task", "serving", "is_rejected"),
    [
        *(("text-ranking", each, True) for each in (0.5, REFUSAL, UNSET)),
        ("text-ranking", ERROR, False),
        ("tensor", {"y": 1}, True),
        *(("tensor", each, False) for each in (ERROR, REFUSAL, UNSET)),
    ],
)
def test_an_error_on_the_sample_is_judged_by_the_serving_revisions_outcome(task, serving, is_rejected):
    next(steps := run_sample(TASKS[task], None, {"new": 1}, {"old": 1}))
    call = steps.send(ERROR)
    assert call.is_for_serving and call.parameters == {"old": 1}
    with pytest.raises(StopIteration) as end:
        steps.send(serving)
    assert bool(end.value.value) == is_rejected
