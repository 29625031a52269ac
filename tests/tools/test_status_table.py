import io

import pytest
from rich.console import Console

from batchyard.tools import status_table
from tests.tools.overviews import model, overview

LONG = "a-model-whose-name-is-as-long-as-any-name-can-be-01"
MANY_MODELS = overview(
    *(model(f"idle-{n}", "cold") for n in range(150)),
    *(model(f"quick-{n}", slowest="infer", ms=5) for n in range(47)),
    model("broken", "failed", "no weights " * 30),
    model(LONG, slowest="postprocess", ms=12_345, queued=99_999),
    model("stuck", slowest="preprocess", queued=7),
)


def drawn(overview, height=None):
    screen = Console(file=io.StringIO(), width=80)
    screen.print(status_table.draw(overview, screen, height))
    return screen.file.getvalue().splitlines()


@pytest.mark.parametrize("height", [16, 22, 50])
def test_200_models_fit_a_terminal_with_the_trouble_in_sight(height):
    lines = drawn(MANY_MODELS, height)
    assert len(lines) <= height
    assert lines[1].split() == ["stuck", "loaded", "0", "0", "-", "-", "7", "in", "preprocess"]
    assert lines[2].split()[1:] == ["loaded", "12k", "0", "12s", "12s", "100k", "postprocess", "12s"]
    assert any("150 cold" in line for line in lines)
    assert lines[-1].startswith("broken: no weights")


def test_with_no_height_every_model_and_the_whole_error_are_there():
    text = "\n".join(drawn(MANY_MODELS))
    assert all(f"\n{pool.name[:12]}" in text for pool in MANY_MODELS.pools)
    assert (text.count("weights"), "…" in text) == (30, False)


def test_no_models_is_said_in_words():
    assert drawn(overview())[0].startswith("No model is served")
