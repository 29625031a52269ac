"""The workload's model on Mosec, as its user would write it. PEER_BATCH and PEER_WORKERS tune it."""

import json
import os
from typing import Any

import mosec

from benchmarks import workload

BATCH, WORKERS = int(os.environ["PEER_BATCH"]), int(os.environ["PEER_WORKERS"])


class Embed(mosec.Worker):
    def __init__(self) -> None:
        import torch
        from transformers import AutoModel, AutoTokenizer

        torch.set_num_threads(max(1, torch.get_num_threads() // WORKERS))
        self.tokenizer = AutoTokenizer.from_pretrained(workload.MODEL)
        self.model = AutoModel.from_pretrained(workload.MODEL).eval()

    def deserialize(self, data: bytes) -> str:
        return json.loads(data)["inputs"]

    def forward(self, data: Any) -> Any:
        import torch

        texts = data if BATCH > 1 else [data]
        tokens = self.tokenizer(
            texts, padding=True, truncation=True, max_length=workload.MAX_TOKENS, return_tensors="pt"
        )
        with torch.inference_mode():
            summed = (self.model(**tokens)[0] * tokens["attention_mask"][..., None]).sum(1)
            vectors = torch.nn.functional.normalize(summed).tolist()
        return vectors if BATCH > 1 else vectors[0]


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(Embed, num=WORKERS, max_batch_size=BATCH, max_wait_time=5, route=workload.PATH)
    server.run()
