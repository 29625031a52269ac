"""A cheap built-in model on torch, which has one execution slot, answers a backlog of lists."""

import numpy as np

from batchyard.settings import Settings
from tests.checkpoints import TEXTS, Pipeline, tiny_encoder
from tests.servers import eventually
from tests.stacks import refusal, resource, save, serving


def test_every_text_gets_its_own_vector_and_a_bad_one_is_named(tmp_path, callers):
    folder = tiny_encoder(tmp_path / "encoder")
    expected = Pipeline(folder, Settings(device="cpu")).batch(TEXTS, normalize=True)
    model = resource("tiny", source=f"file://{folder}", engine="torch", batching={"maxSize": 8})
    orders = np.random.default_rng(0).integers(len(TEXTS), size=(60, 21))

    def check(order):
        body = {"model": "tiny", "input": [TEXTS[at] for at in order]}
        data = stack.post("/v1/embeddings", json=body).json()["data"]
        np.testing.assert_allclose(
            [each["embedding"] for each in data], np.take(expected, order, 0), atol=1e-5
        )

    with serving(save(tmp_path / "model.yaml", model), preload_torch=True) as stack:
        check(orders[0])
        assert len(list(callers.map(check, orders))) == 60
        assert refusal(stack.ask(["a"] * 5 + [3, "a", "a"], "tiny"))[2].startswith("inputs[5]: ")
        eventually(lambda: stack.info("tiny")["queued"] == 0)
