"""Tests the examples and the sample that come before a cutover, on a running `batchyard serve`."""

import itertools
import shutil
import threading
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import skops.io
from sklearn.linear_model import LinearRegression

from tests.authoring.declared import counter
from tests.checkpoints import tiny_classifier, tiny_encoder
from tests.servers import eventually
from tests.stacks import PROBE, model_pool, probe, resource, save, serving


class Models:
    """Declares models of one shared pool to a running stack, and follows their updates."""

    def __init__(self, stack, folder):
        self.stack, self._folder = stack, folder

    def declare(self, document):
        document["spec"]["pool"] = "shared"
        save(self._folder / f"{document['metadata']['name']}.yaml", document)

    def promoted(self, document):
        """Declare a model or its update, and wait until that serves."""
        name = document["metadata"]["name"]
        before = self.stack.info(name).get("revision")
        self.declare(document)
        eventually(lambda: self.stack.info(name).get("revision") not in (None, before), 120)

    def rejected(self, document):
        """Declare an update, wait for its rejection, and return the reason."""
        name = document["metadata"]["name"]
        before = self.stack.info(name)

        def new_rejection():
            rollout = self.stack.info(name).get("rollout") or {}
            return (
                rollout.get("state") == "rejected" and rollout != before.get("rollout") and rollout["error"]
            )

        self.declare(document)
        reason = eventually(new_rejection, 120)
        assert self.stack.info(name)["revision"] == before.get("revision")
        return reason.partition("was rejected: ")[2]

    @contextmanager
    def under_load(self, name, inputs, is_right):
        """Have two callers send requests throughout, and assert that each gets a right answer."""
        stop, outcomes = threading.Event(), []

        def call():
            for number in itertools.count():
                if stop.wait(0.01):
                    return
                response = self.stack.ask(inputs(number), name)
                outcomes.append((response.is_success and is_right(number, response.json())) or response.text)

        threads = [threading.Thread(target=call) for _ in range(2)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop.set()
            for thread in threads:
                thread.join()
        assert set(outcomes) == {True}

    def under_probe_load(self, name, *sums):
        return self.under_load(name, int, lambda number, got: got["say"] == number and got["sum"] in sums)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save(folder / "pool.yaml", model_pool())
    with serving(folder, env={"BATCHYARD_REPLAY": "false"}, preload_torch=True) as stack:
        yield Models(stack, folder)


def built_in(name, folder, **spec):
    return resource(name, source=f"file://{folder}", engine="torch", **spec)


def test_a_misspelt_default_is_rejected_with_nothing_configured(models, tmp_path):
    old, new = tiny_encoder(tmp_path / "old"), tiny_encoder(tmp_path / "new", seed=1)
    models.promoted(built_in("embedder", old))
    vector = models.stack.answer("the cat", "embedder")
    with models.under_load(
        "embedder", lambda _: "the cat", lambda _, got: np.allclose(got, vector, atol=1e-4)
    ):
        for source in (old, new):
            assert models.rejected(built_in("embedder", source, parameters={"normalise": True})).startswith(
                'the task\'s sample input "Hello, world", with the default parameters {"normalise":true},'
                " failed with 422 invalid_input: unknown parameter 'normalise'"
            )
    models.promoted(built_in("embedder", old, parameters={"dimensions": 4}))
    assert len(models.stack.answer("the cat", "embedder")) == 4


def test_an_example_is_matched_against_the_body_of_the_route(models, tmp_path):
    folder = tiny_encoder(tmp_path, "BertForSequenceClassification")
    models.promoted(built_in("classifier", folder))
    examples = [
        {"inputs": inputs, "expect": models.stack.answer(inputs, "classifier", parameters={"top_k": 1})}
        for inputs in ("the cat", ["the cat", "a dog"])
    ]
    models.promoted(built_in("classifier", folder, parameters={"top_k": 2}, examples=examples))


def test_a_sample_that_does_not_fit_rejects_nothing_and_a_picture_fits(models, tmp_path):
    masked = tiny_encoder(tmp_path / "masked", "BertForMaskedLM")
    for file in masked.glob("*.json"):
        file.write_text(file.read_text().replace("[MASK]", "[GAP]"))
    for name, folder, spec in (
        ("gaps", masked, {"task": "fill-mask"}),
        ("pictures", tiny_classifier(tmp_path / "pictures"), {}),
    ):
        models.promoted(built_in(name, folder, **spec))
        models.promoted(built_in(name, folder, parameters={"top_k": 1}, **spec))
        assert "top_k must be" in models.rejected(built_in(name, folder, parameters={"top_k": 0}, **spec))


def test_a_model_file_gets_a_sample_of_its_own_shape(models, tmp_path):
    for width in (2, 3):
        skops.io.dump(LinearRegression().fit(np.eye(width), range(width)), tmp_path / f"{width}.skops")
        models.promoted(resource("table", source=f"file://{tmp_path}/{width}.skops"))
    wrong = resource("table", source=f"file://{tmp_path}/3.skops", parameters={"probabilities": True})
    reason = models.rejected(wrong)
    assert "sample input [[1.0,1.0,1.0]]" in reason and "has no probabilities" in reason


def test_a_raising_model_and_a_wrong_answer_are_rejected_and_a_good_edit_is_not(models, tmp_path):
    shutil.copytree(PROBE, broken := tmp_path / "broken")
    with (broken / "probe.py").open("a") as code:
        code.write("Scale.predict = lambda *_: throw(KeyError('weights'))\n")
    models.promoted(probe("scale"))
    examples = [{"inputs": "a"}, {"inputs": ["b", "c"], "expect": [{"say": "b", "sum": 6.005}]}]
    with models.under_probe_load("scale", 3):
        assert models.rejected(probe("scale", source=f"file://{broken}", examples=examples[:1])) == (
            "examples[0], with the inputs \"a\", failed with 500 model_error: KeyError: 'weights'"
        )
        assert models.rejected(probe("scale", {"factor": 5}, examples=examples)).startswith(
            'examples[1], with the inputs ["b","c"], should give 6.005 at [0][\'sum\'], but gave 15.0, in'
        )
    with models.under_probe_load("scale", 3, 6):
        models.promoted(probe("scale", {"factor": 2}, examples=examples))
    assert models.stack.answer("a", "scale")["sum"] == 6


def test_a_first_revision_serves_only_once_its_examples_pass(models):
    example = {"inputs": "a", "parameters": {"b": 2}, "expect": {"parameters": {"a": 1, "b": 2}}}
    assert "but gave nothing" in models.rejected(probe("first", examples=[example]))
    assert models.stack.ask("a", "first").status_code == 503
    models.promoted(probe("first", examples=[example], parameters={"a": 1, "b": 1}))
    assert models.stack.answer("a", "first")["parameters"] == {"a": 1, "b": 1}


def test_a_call_that_outlasts_a_short_timeout_is_no_failure(models):
    models.promoted(probe("brisk", timeoutSeconds=1, examples=[{"inputs": {"infer": 6.0}}]))


def test_a_crash_on_an_example_is_a_rejection_even_without_replay(models, tmp_path):
    journal = tmp_path / "journal"
    models.promoted(probe("crasher"))
    update = probe("crasher", {"journal": str(journal)}, examples=[{"inputs": {"infer": "kill"}}])
    assert "this input ended its process 3 times" in models.rejected(update)
    assert len(journal.read_text().splitlines()) == 3
    assert models.stack.answer("a", "crasher")["sum"] == 3


def test_a_streams_example_gets_all_of_its_chunks(models):
    models.promoted(counter("count"))
    chunks = models.stack.answer(inputs := {"name": "a", "count": 3}, "count")
    update = partial(counter, "count", parameters={"unused": 1})
    reason = models.rejected(update(examples=[{"inputs": inputs, "expect": [*chunks, {}]}]))
    assert f"should give {{}} at [{len(chunks)}], but gave nothing" in reason
    models.promoted(update(examples=[{"inputs": inputs, "expect": chunks}]))


def test_an_evicted_candidate_that_fails_to_load_for_its_examples_is_retried(tmp_path):
    shutil.copytree(PROBE, flaky := tmp_path / "flaky")
    outage = tmp_path / "outage"
    with (flaky / "probe.py").open("a") as code:
        code.write(f"load, outage = Scale.__init__, Path('{outage}')\n")
        code.write(
            "Scale.__init__ = lambda *all: throw(OSError('away')) if outage.exists() else load(*all)\n"
        )
    (folder := tmp_path / "models").mkdir()
    save(folder / "pool.yaml", model_pool(cache={"maxModels": 1}), probe("other", pool="shared"))
    with serving(folder) as stack:
        models, update = Models(stack, folder), partial(probe, source=f"file://{flaky}")
        models.promoted(probe())
        models.declare(update(rollout={"mode": "shadow"}))
        eventually(lambda: "traffic" in str(stack.info()["rollout"]))
        stack.answer("a", "other")  # This evicts the candidate.
        outage.touch()
        models.declare(update(examples=[{"inputs": "a"}]))
        eventually(lambda: "away" in str(stack.info()["rollout"]), 30)
        outage.unlink()
        eventually(lambda: stack.info()["rollout"] is None, 40)
