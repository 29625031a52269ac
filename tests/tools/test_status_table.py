import io
from dataclasses import replace

import msgspec
import pytest
from rich.console import Console

from batchyard.gateway.telemetry.bases import base_overview
from batchyard.telemetry.overview import CachedBaseOverview, Overview, ReplicaOverview
from batchyard.tools import status_table
from batchyard.tools.status import only_model
from tests.tools.overviews import model, overview, traffic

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


@pytest.fixture(scope="module")
def fine_tunes():
    """Return an overview of a plain model and 1,000 fine-tunes in one pool. Two of them have failed."""
    source = "hf://org/minilm@c9745ed"
    models = [
        *(model(f"shop-{n}", slowest="infer", ms=5) for n in range(997)),
        model("busy", slowest="infer", ms=4, queued=300),
        *(model(f"broken-{n}", "failed", "it is damaged") for n in range(2)),
    ]
    models = [replace(each, base=source) for each in models]
    copy = CachedBaseOverview(source, "minilm", 2**27, [each.name for each in models[:998]])
    base = base_overview(source, models, [ReplicaOverview("one", True, [], [copy])], traffic("infer", 5, 300))
    whole = overview(model("plain"), *models)
    pool = replace(whole.pools[0], name="shared", models=[model("plain"), *models], bases=[base])
    return replace(whole, pools=[pool])


@pytest.mark.parametrize("height", [26, 50])
def test_a_base_shows_its_failing_and_busiest_fine_tunes_and_the_memory_saved(fine_tunes, height):
    lines = drawn(fine_tunes, height)
    assert len(lines) <= height
    assert lines[1].split()[:2] == ["minilm", "base"]
    indented = [line.split()[0] for line in lines[2:7] if line.startswith("  ")]
    assert sorted(indented) == ["broken-0", "broken-1", "busy", "shop-0", "shop-1"]
    assert lines[7].startswith("plain") and lines[8].startswith("and 995 more (995 loaded)")
    assert lines[11].split() == ["minilm", "shared", "1000", "998", "2", "128MiB", "125GiB"]


def test_with_no_height_every_fine_tune_is_under_its_base(fine_tunes):
    lines = drawn(fine_tunes)
    assert all(line.startswith("  ") for line in lines[2:1002]) and lines[1002].startswith("plain")


def test_one_model_is_shown_with_its_own_base_only(fine_tunes):
    assert "base hf://org/minilm@c9745ed" in "\n".join(drawn(only_model(fine_tunes, "busy")))
    assert "minilm" not in "\n".join(drawn(only_model(fine_tunes, "plain")))


def test_the_answer_of_a_server_that_knows_no_bases_is_read():
    def without_bases(node):
        if isinstance(node, dict):
            return {name: without_bases(each) for name, each in node.items() if name not in ("base", "bases")}
        return list(map(without_bases, node)) if isinstance(node, list | tuple) else node

    older = msgspec.convert(without_bases(msgspec.to_builtins(MANY_MODELS)), Overview)
    assert drawn(older, 22) == drawn(MANY_MODELS, 22)
