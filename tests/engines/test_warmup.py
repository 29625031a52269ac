import numpy as np
import pytest

from batchyard.engines.pytorch.devices import Cpu
from batchyard.engines.pytorch.warmup import warm_engine
from tests.engines.toy import Checkpoint, Toy


def answer(engine):
    return engine.run("toy", {"x": np.ones((1, 4), np.float32)})["y"].item()


def test_every_sample_has_run_before_the_engine_is_returned(tmp_path, monkeypatch):
    shapes, forward = [], Toy.forward
    monkeypatch.setattr(Toy, "forward", lambda self, x: shapes.append(x.shape) or forward(self, x))
    engine = warm_engine("toy", Checkpoint(tmp_path, "plain").recipe, "cpu", "auto", 1)
    assert shapes == [(2, 3), (1, 5), (4, 2)]
    assert (engine.precision, answer(engine)) == ("float16", 8)


@pytest.mark.parametrize(("has_bfloat16", "precision"), [(True, "bfloat16"), (False, "float32")])
def test_auto_leaves_float16_when_activations_overflow(tmp_path, monkeypatch, has_bfloat16, precision):
    monkeypatch.setattr(Cpu, "has_bfloat16", has_bfloat16)
    engine = warm_engine("toy", Checkpoint(tmp_path, "large").recipe, "cpu", "auto", 1)
    assert (engine.precision, answer(engine)) == (precision, pytest.approx(80_008, rel=0.01))


def test_a_stated_precision_is_kept_even_when_it_overflows(tmp_path):
    engine = warm_engine("toy", Checkpoint(tmp_path, "large").recipe, "cpu", "float16", 1)
    assert (engine.precision, answer(engine)) == ("float16", np.inf)
