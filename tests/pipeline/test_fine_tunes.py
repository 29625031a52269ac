"""Fine-tunes of one base share batches in a running stack, and each stays a model of its own."""

import re
import shutil
import threading

import numpy as np
import peft
import pytest
import torch
import transformers

from benchmarks import load
from tests.checkpoints import tiny_encoder
from tests.servers import eventually
from tests.stacks import model_pool, refusal, resource, save, serving

TEXTS = ["the cat sat on a mat", "a dog", "The Cat sat"]
NAMES = [f"tune-{number}" for number in range(6)]


class Family:
    """A tiny classifier, with adapters that differ in rank, targets and labels, and PEFT's logits."""

    def __init__(self, folder):
        self.folder, self.logits = folder, {}
        self.base = tiny_encoder(folder / "base", "BertForSequenceClassification", num_labels=2)
        self._record("base", transformers.BertForSequenceClassification.from_pretrained(self.base))
        for number, name in enumerate([*NAMES, "retrained"]):
            torch.manual_seed(number)
            network = transformers.BertForSequenceClassification.from_pretrained(
                self.base, num_labels=2 + number, ignore_mismatched_sizes=True
            )
            targets = [["query", "value"], ["dense"], ["key"]][number % 3]
            config = peft.LoraConfig(
                task_type="SEQ_CLS", r=1 + number, target_modules=targets, init_lora_weights=False
            )
            self._record(name, tuned := peft.get_peft_model(network, config))
            tuned.save_pretrained(folder / name)

    def _record(self, name, network):
        tokens = transformers.AutoTokenizer.from_pretrained(self.base)(
            TEXTS, padding=True, return_tensors="pt"
        )
        self.logits[name] = network.eval()(**tokens).logits.detach().numpy()

    def resource(self, name, folder=None, **spec):
        base = {} if name == "base" else {"base": f"file://{self.base}"}
        source = f"file://{self.folder / (folder or name)}"
        return resource(name, source=source, pool="shared", engine="torch", **base | spec)

    def answered_by(self, response, at=0):
        """Return the name of the fine-tune whose logits a response holds for the text with this index."""
        assert response.status_code == 200, response.text
        (labels,) = response.json()
        found = [each["score"] for each in sorted(labels, key=lambda each: each["label"])]
        expected = ((name, rows[at]) for name, rows in self.logits.items() if len(rows[at]) == len(found))
        return next((name for name, row in expected if np.allclose(found, row, atol=1e-3)), None)


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return Family(tmp_path_factory.mktemp("family"))


def ask(stack, name, at=0):
    return stack.ask(TEXTS[at], name, parameters={"function_to_apply": "none"})


def batch_size(response):
    return load.batch_size(response.headers["server-timing"], "infer")


def test_one_batch_serves_every_fine_tune_and_the_base_in_one_place_of_the_cache(family, tmp_path, callers):
    names = ["base", *NAMES]
    models = [family.resource(name, batching={"maxWaitMilliseconds": 3000}) for name in names]
    file = save(tmp_path / "m.yaml", model_pool(cache={"maxModels": 1}), *models)
    with serving(file, preload_torch=True) as stack:
        eventually(lambda: all(stack.info(name).get("task") for name in names))
        list(callers.map(lambda name: ask(stack, name), names))
        responses = list(callers.map(lambda at: ask(stack, names[at], at % 3), range(7)))
        assert [family.answered_by(each, at % 3) for at, each in enumerate(responses)] == names
        assert list(map(batch_size, responses)) == [7] * 7
        assert {stack.info(name)["state"] for name in names} == {"loaded"}
        counted = re.findall(
            r'stage_work_seconds_count\{model="(.*?)".*?stage="infer"\} (\d+)', stack.get("/metrics").text
        )
        assert dict(counted) == dict.fromkeys(names, "2")


def test_adding_changing_damaging_and_removing_one_disturbs_no_other(family, tmp_path, callers):
    file, steady, done = tmp_path / "m.yaml", NAMES[:3], threading.Event()
    changing, removed, added = NAMES[3:]
    shutil.copytree(family.folder / added, damaged := tmp_path / "damaged")
    weights = damaged / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-64] + b"\xff" * 64)  # The last values are NaN.

    def keep_asking(name):
        found = set()
        while not done.is_set():
            found |= {family.answered_by(ask(stack, name, at), at) for at in range(3)}
        return found

    kept = [model_pool(), *map(family.resource, steady)]
    file = save(file, *kept, family.resource(changing), family.resource(removed))
    with serving(file, preload_torch=True) as stack:
        assert [family.answered_by(ask(stack, name)) for name in NAMES[:5]] == NAMES[:5]
        asking = [callers.submit(keep_asking, name) for name in (*steady, changing)]
        try:
            new = [
                family.resource(changing, "retrained"),
                family.resource(added),
                family.resource("bad", damaged),
            ]
            save(file, *kept, *new)
            eventually(lambda: family.answered_by(ask(stack, changing)) == "retrained")
            eventually(lambda: ask(stack, removed).status_code == 404)
            assert family.answered_by(ask(stack, added)) == added
            assert "NaN" in refusal(ask(stack, "bad"))[2]
        finally:
            done.set()
        assert [each.result() for each in asking[:3]] == [{name} for name in steady]
        assert asking[3].result() <= {changing, "retrained"}
        loads = re.findall(
            r'cache_loads_total\{model="(.*?)",outcome="ok".*?\} (\d+)', stack.get("/metrics").text
        )
        assert [count for name, count in loads if name in steady] == ["1"] * 9  # Once in each stage.


def test_a_base_that_was_loaded_first_joins_its_fine_tunes(family, tmp_path, callers):
    file, waiting = tmp_path / "m.yaml", {"batching": {"maxWaitMilliseconds": 500}}
    base = [model_pool(), family.resource("base", pinned=True, **waiting)]
    with serving(save(file, *base), preload_torch=True) as stack:
        assert family.answered_by(ask(stack, "base")) == "base"
        save(file, *base, family.resource(NAMES[0], **waiting))
        eventually(lambda: stack.info(NAMES[0]).get("task"))

        def share_a_batch():
            responses = list(callers.map(lambda name: ask(stack, name), ["base", NAMES[0]]))
            assert list(map(family.answered_by, responses)) == ["base", NAMES[0]]
            return list(map(batch_size, responses)) == [2, 2]

        eventually(share_a_batch)
