"""Tests the text modes, and the second encoder with which the fast path gives each token's vector."""

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from batchyard.authoring import Item, Request
from batchyard.errors import InvalidInput, LoadError, ModelError
from batchyard.tasks.text.modes import MODE, TextMode
from tests.checkpoints import Pipeline
from tests.tasks import retrievers

PER_TOKEN = {MODE: TextMode.PER_TOKEN}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return retrievers.embedder(tmp_path_factory.mktemp("embedder") / "model")


def test_it_is_loaded_once_when_asked_for_and_counts_as_the_models_memory(folder, settings):
    pipeline = Pipeline(folder, settings)
    pipeline.one("a cat")
    alone = pipeline.model.memory_bytes
    expected = SentenceTransformer(str(folder), device="cpu").encode("a cat", output_value="token_embeddings")
    for _ in range(2):
        np.testing.assert_allclose(pipeline.one("a cat", **PER_TOKEN), expected, atol=1e-5)
        assert pipeline.model.memory_bytes == 2 * alone
    pipeline.model.close()
    with pytest.raises(ModelError, match="closed"):
        pipeline.one("a cat", **PER_TOKEN)
    assert pipeline.model.memory_bytes == 0


def test_it_is_refused_if_both_encoders_would_exceed_the_pools_memory(folder, settings):
    alone = Pipeline(folder, settings).model.memory_bytes
    pipeline = Pipeline(folder, settings.model_copy(update={"max_memory": alone + 1}))
    with pytest.raises(LoadError, match="no room"):
        pipeline.one("a cat", **PER_TOKEN)
    assert len(pipeline.one("a cat")) == 16 and pipeline.model.memory_bytes == alone


def test_no_mode_is_sent_to_an_infer_process_of_the_first_release(folder, settings):
    processor = Pipeline(folder, settings).before
    assert "input_ids" in processor.for_older_stages(processor.preprocess(Request("a cat", {})))
    for mode in (TextMode.PER_TOKEN, TextMode.TOKENIZE):
        with pytest.raises(InvalidInput, match="finished its upgrade"):
            processor.for_older_stages(processor.preprocess(Request("a cat", {MODE: mode})))


def test_the_library_path_tokenises_one_long_text_at_each_step(tmp_path, settings):
    pipeline, parameters = Pipeline(retrievers.layer_norm(tmp_path / "model"), settings), {MODE: "tokenize"}
    items = [Item(pipeline.before.preprocess(Request("cat " * 9000, parameters)), parameters) for _ in "ab"]
    assert pipeline.model.runs_in_steps(items[0])
    steps = list(pipeline.model.steps(items))
    assert [[each is not None for each in step] for step in steps] == [[True, False], [False, True]]
