"""Tests `engine: compile`. Two tests run the real compiler, and the rest use a fake that can misbehave."""

import gc
import logging
import threading
import weakref

import pytest
import torch

from batchyard.engines.pytorch import compiled
from tests.checkpoints import Pipeline, least_cosine, tiny_encoder
from tests.engines.toy import Checkpoint
from tests.servers import eventually

SHORT, LONG = "the cat", "the dog sat " * 7
THREE = [SHORT, "a dog", "cat"]


class Compiler:
    """Stands in for `torch.compile`."""

    def __init__(self):
        self.shapes, self.before, self.after = [], lambda: None, lambda outputs: outputs

    def __call__(self, network, **_):
        def run(**inputs):
            self.before()
            self.shapes.append(tuple(next(iter(inputs.values())).shape))
            return self.after(network(**inputs))

        return run


@pytest.fixture
def compiler(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "batchyard")
    monkeypatch.setattr(torch, "compile", compiler := Compiler())
    return compiler


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny_encoder(tmp_path_factory.mktemp("encoder"))


def settled(pipeline):
    eventually(lambda: not pipeline.model.optimizing, 400)
    return pipeline.model.engine


def fail():
    raise RuntimeError("the kernel is broken")


def test_compiled_buckets_give_eager_answers_and_never_compile_on_a_callers_thread(encoder, settings):
    eager, pipeline = (Pipeline(encoder, settings, engine=each) for each in ("torch", "compile"))
    assert settled(pipeline) == "compile"
    for _ in range(compiled.CALLS_TO_COMPILE):
        pipeline.batch(THREE)
    assert settled(pipeline) == "compile"

    calls = []
    engine = pipeline.model._selector.engine
    engine._eager.run = lambda *_: calls.append("eager")
    with torch.compiler.set_stance("fail_on_recompile"):
        for inputs in ([SHORT], THREE, [*THREE, "the dog sat on a cat"]):
            assert least_cosine(pipeline.batch(inputs), eager.batch(inputs)) > 0.99999
    assert not calls

    weights = weakref.ref(next(engine._eager.networks.parameters()))
    del engine
    pipeline.model.close()
    gc.collect()
    assert weights() is None


def test_with_no_cpp_compiler_eager_torch_serves_and_the_log_says_why(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    with torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler")}):
        monkeypatch.setattr(compiled.CompiledEngine, "_schedule", lambda engine, job: engine.run_job(job))
        selection = Checkpoint(tmp_path, "plain").start("compile")
    assert selection.engine.name == "torch"
    assert selection.engine.run("toy", {"x": torch.ones(1, 5).numpy()})["y"].item() == 10
    assert "toy runs on eager torch, since torch.compile failed" in caplog.text


def test_callers_are_answered_while_a_bucket_compiles(encoder, settings, compiler):
    compiler.before = (gate := threading.Event()).wait
    try:
        pipeline = Pipeline(encoder, settings, engine="compile")
        early = pipeline.one(SHORT)
        assert (pipeline.model.engine, pipeline.model.optimizing) == ("torch", True)
    finally:
        gate.set()
    assert settled(pipeline) == "compile"
    compiler.shapes.clear()
    assert pipeline.one(SHORT) == pytest.approx(early, abs=1e-5)
    assert compiler.shapes == [(1, 16)]


def test_a_shape_is_compiled_once_it_has_come_often_enough(encoder, settings, compiler):
    pipeline = Pipeline(encoder, settings, engine="compile")
    for _ in range(compiled.CALLS_TO_COMPILE):
        settled(pipeline)
        assert (1, 32) not in compiler.shapes
        pipeline.one(LONG)
    settled(pipeline)
    assert (1, 32) in compiler.shapes


def test_only_so_many_buckets_are_compiled(encoder, settings, compiler, monkeypatch):
    monkeypatch.setattr(compiled, "MOST_BUCKETS", 2)
    pipeline = Pipeline(encoder, settings, engine="compile")
    for inputs in [[SHORT], THREE, [LONG]] * 2 * compiled.CALLS_TO_COMPILE:
        settled(pipeline)
        pipeline.batch(inputs)
    assert set(compiler.shapes) == {(1, 16), (4, 16)}


def test_a_bucket_that_gives_other_values_is_never_used(encoder, settings, compiler, caplog):
    compiler.after = lambda outputs: {name: each + 0.1 for name, each in outputs.items()}
    pipeline = Pipeline(encoder, settings, engine="compile")
    assert settled(pipeline) == "torch"
    assert pipeline.one(SHORT) == Pipeline(encoder, settings).one(SHORT)
    assert "compiled, 'embedding' differs" in caplog.text


def test_a_failure_while_serving_loses_no_call(encoder, settings, compiler, caplog):
    pipeline = Pipeline(encoder, settings, engine="compile")
    assert settled(pipeline) == "compile"
    compiler.before = fail
    assert pipeline.one(SHORT) == Pipeline(encoder, settings).one(SHORT)
    assert pipeline.model.engine == "torch"
    assert "torch.compile failed: RuntimeError: the kernel is broken" in caplog.text


def test_inputs_that_fail_on_eager_torch_too_cost_nothing_that_was_compiled(encoder, settings, compiler):
    pipeline = Pipeline(encoder, settings, engine="compile")
    settled(pipeline)
    with pytest.raises(IndexError):
        pipeline.model.run([{"input_ids": torch.tensor([10**6]).numpy()}])
    assert pipeline.model.engine == "compile"
