"""A stream that counts, and does what its input tells it to.

An input has a `name`, and may have: `count`, the chunks that it gets; `every`, which steps give one; `pad`,
their size; `random`, to give other chunks each time; `at`, an action of the probe's by number of the step;
`after`, the same for postprocess; and `journal`, a file that says when its item was seen to have ended.
"""

import itertools
import json
import os
import random
import signal
import time
from pathlib import Path

from batchyard import Model, Processor, TensorSpec


def act(action):
    if action == "raise":
        raise RuntimeError("the stream broke")
    if action == "dawdle":
        time.sleep(random.random() / 100)
    elif action and action.startswith("kill-once:"):
        if not (mark := Path(action.partition(":")[2])).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
    elif action:
        Path(f"{action}.reached").touch()
        while not Path(action).exists():
            time.sleep(0.01)


class Orders(Processor):
    def preprocess(self, request):
        request.state = request.inputs if isinstance(request.inputs, dict) else {"name": request.inputs}
        return {"orders": json.dumps(request.state | request.parameters)}

    def postprocess(self, request, outputs):
        after, number = request.state.get("after", {}), int(outputs["number"])
        act(after.get(str(number), after.get("each")))
        return {
            "text_output": f"{request.state['name']}{number} ",
            "batch": outputs["batch"],
            "pad": "x" * request.state.get("pad", 0),
            "pid": os.getpid(),
        }


class Count(Model):
    streaming = True
    outputs = (TensorSpec("number", "int64", []), TensorSpec("batch", "int64", []))

    def predict(self, batch):
        orders, sent = [json.loads(item["orders"].item()) for item in batch], [0] * len(batch)
        try:
            for step in itertools.count():
                entries = []
                for at, (item, each) in enumerate(zip(batch, orders, strict=True)):
                    act(None if item.ended else each.get("at", {}).get(str(step)))
                    if item.ended or step % each.get("every", 1):
                        entries.append(None)
                        continue
                    number = random.getrandbits(60) if each.get("random") else sent[at]
                    size = 0 if each.get("steady") else len(batch)
                    entries.append({"number": 0.5 if each.get("wrong") == step else number, "batch": size})
                    sent[at] += 1
                    if sent[at] == each.get("count", 3):
                        item.end()
                yield entries
                for item, each in zip(batch, orders, strict=True):
                    if item.ended and "journal" in each:
                        Path(each["journal"]).write_text("ended")
                time.sleep(max(each.get("pause", 0) for each in orders))
        finally:
            for each in orders:
                if "journal" in each:
                    Path(each["journal"]).write_text("closed")


class Hungry(Model):
    """It has memory for two items, which they take at their second step."""

    streaming, held = True, 0

    def predict(self, batch):
        yield [{"number": 0, "batch": 0}] * len(batch)
        self.held += len(batch)
        try:
            if self.held > 2:
                raise MemoryError
            for number in range(1, 5):
                yield [{"number": number, "batch": 0}] * len(batch)
        finally:
            self.held -= len(batch)


class Words(Model):
    """It uses nothing but `None`, and has no processor."""

    streaming = True

    def predict(self, batch):
        words = [item["text_input"].item().split() for item in batch]
        for step in itertools.zip_longest(*words):
            yield [None if word is None else {"text_output": word + b"."} for word in step]
