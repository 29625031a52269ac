"""Makes up the registry entries and heartbeat reports of a pool of fine-tunes."""

from batchyard.messages import ModelState, ProcessReport, SharedBase, Stage
from tests.stacks import resource, served

MIB = 2**20
MINILM = f"hf://sentence-transformers/all-MiniLM-L6-v2@{'c9' * 20}"
BASE = SharedBase("minilm-onnx", MINILM, 100 * MIB)


def fine_tune(name, base=MINILM, pool="shared", **fields):
    return served(resource(name, source=f"s3://adapters/{name}", base=base, pool=pool), **fields)


def plain(name, source=MINILM, **fields):
    return served(resource(name, source=source, pool="shared"), **fields)


def sharing(base=BASE, memory_bytes=MIB):
    return ModelState("loaded", engine="onnx", memory_bytes=memory_bytes, base=base)


def infer_report(states, process="infer-0"):
    """Return a report, given pairs of a registry entry and its state."""
    by_revision = {model.revision.id: state for model, state in states}
    return ProcessReport(Stage.INFER, "", by_revision, process=process)


def thousand():
    """Return 1,000 fine-tunes with their states. `shop-700` has failed, and the last 99 are cold."""
    states = [sharing()] * 901 + [ModelState("cold")] * 99
    states[700] = ModelState("failed", error="the adapter is damaged")
    return [(fine_tune(f"shop-{number}"), state) for number, state in enumerate(states)]
