"""Every message is encoded as the first release encoded it, so that old and new pods can run side by side.

`released_messages.json` holds what the code of commit 1c1a293 made of these samples, with MessagePack in
hexadecimal. Never regenerate it. The samples use positional arguments, which also fixes the order of fields.
"""

import json
import re
from pathlib import Path

import msgspec
import pytest
import redis

from batchyard import messages
from batchyard.messages import (
    Blame,
    CustomCode,
    DeclaredTensor,
    Failure,
    GatewayStats,
    LoadCommand,
    ModelState,
    Payload,
    ProcessReport,
    Reply,
    RequestStats,
    Revision,
    ServedModel,
    Signature,
    SourceResolution,
    Stage,
    StageTiming,
    StageTotals,
    TensorLayout,
    TensorRef,
    WireTensor,
)
from batchyard.policy.process_activity import CallPace, LoadCrashes, ProcessActivity, RecordedCall
from tests.broker.clients import claim_front

RELEASED = json.loads(Path(__file__).with_name("released_messages.json").read_text())

TIMING = StageTiming(Stage.INFER, 1.5, 2.5, 8, True, True)
TENSORS = TensorRef([TensorLayout("x", "<f4", (2, 3), 16, 5)], b"data")
SIGNATURE = Signature((DeclaredTensor("x", "FP32", (-1,)),), (DeclaredTensor("y", "BYTES", ()),), True)
STATE = ModelState("loaded", "error", True, 2, "onnx", True, 100, SIGNATURE)
RESOLVED = {"draft": SourceResolution("hf://a@1", "task", ("text",), "error")}
CODE = CustomCode("m:Model", "m:Processor", {"a": 1})
REVISION = Revision("id", "m", "pool", "hf://a@1", "task", "onnx", "fp16", 32, CODE, 0.5, True, True)
PLAIN = Revision("id", "m", "pool", "hf://a@1", None, "auto", "auto", 32, None)
PACE = CallPace(1.5, 2.5, 3, 4.5, 5.5)
CALLS, CRASHES = [RecordedCall(1, "id", "item", 2, 3.5, PACE, True)], {"id": LoadCrashes(1, "why", 2.5)}
STATS = RequestStats(1, 2, {-3: 4}, 5, 6, [StageTotals(1.5, 2.5, 3, 4.5)])
PVCS, BACKPRESSURED = frozenset(["pvc"]), frozenset(["id"])

# Each message appears once with its defaults, and once with every field set.
MESSAGEPACK = {
    "payload with defaults": Payload(b"{}"),
    "payload": Payload(b"{}", b"1", b"media", b"[]", TENSORS, [TIMING], 3.5, True, True, True, "id", "trace"),
    "reply with defaults": Reply("item"),
    "reply": Reply("item", b"1", Failure(503, "item_lost", "why"), [TIMING], True, Blame.HUNG, 7, 3),
    "report with defaults": ProcessReport(Stage.PREPROCESS, "", {"id": ModelState("cold")}),
    "report": ProcessReport(
        Stage.INFER, "t", {"id": STATE}, "shm", "p", RESOLVED, PVCS, False, True, BACKPRESSURED, "a", "b"
    ),
    "load command": LoadCommand("id", True),
    "stats with defaults": GatewayStats("id", {"m": RequestStats()}),
    "stats": GatewayStats("id", {"m": STATS}),
    "wire tensor": WireTensor("x", "INT8", (1, 2), b"ab"),
    "activity with defaults": ProcessActivity("p"),
    "activity": ProcessActivity(
        "p", "shm", CALLS, ["id"], True, 1, 2, True, True, "a", "b", {"id": PACE}, CRASHES
    ),
}
JSON = {
    "revision with defaults": PLAIN,
    "revision": REVISION,
    "model with defaults": ServedModel("m", [], "pool", {}, 120.0, None),
    "model": ServedModel(
        "m", ["a"], "pool", {"a": 1}, 1.5, PLAIN, "error", True, "task", ("text",), PLAIN, PLAIN, 9, ("key",)
    ),
}


@pytest.mark.parametrize("name", MESSAGEPACK)
def test_a_message_has_its_released_bytes(name):
    message, released = MESSAGEPACK[name], bytes.fromhex(RELEASED[name])
    encoded = msgspec.msgpack.encode(message)
    if isinstance(message, ProcessActivity):  # It has gained fields, which the release's decoder skips.
        fields, known = msgspec.msgpack.decode(encoded), msgspec.msgpack.decode(released)
        encoded = msgspec.msgpack.encode({name: fields[name] for name in fields if name in known})
    if isinstance(message, Payload):  # A struct of 16 fields gets a wider map header, even if it omits some.
        encoded = msgspec.msgpack.encode(msgspec.msgpack.decode(encoded))
    if isinstance(message, GatewayStats):  # Its arrays have gained entries, which that decoder skips too.
        fields = msgspec.msgpack.decode(encoded)
        encoded = msgspec.msgpack.encode(fields | {"by_model": {"m": fields["by_model"]["m"][:6]}})
    assert encoded == released
    assert msgspec.msgpack.decode(released, type=type(message)) == message


@pytest.mark.parametrize("name", JSON)
def test_a_registry_entry_has_its_released_text(name):
    assert msgspec.json.encode(JSON[name]).decode() == RELEASED[name]
    assert msgspec.json.decode(RELEASED[name], type=type(JSON[name])) == JSON[name]


def struct_types(value):
    """Return the types of all structs that are in a value, at any depth."""
    if isinstance(value, msgspec.Struct):
        return {type(value)} | struct_types(msgspec.structs.astuple(value))
    if isinstance(value, dict):
        return struct_types(list(value.values()))
    return set().union(*map(struct_types, value)) if isinstance(value, list | tuple) else set()


def test_the_samples_cover_every_struct_that_is_encoded():
    structs = {each for each in vars(messages).values() if isinstance(each, msgspec.StructMeta)}
    never_encoded = {"ItemCounts", "OtherDomains", "Queue", "QueueEntry", "QueueHead"}
    never_encoded |= {"Block", "Quota", "StoredInput"}  # These are newer, and have their own tests.
    never_encoded |= {"Breaker", "CrashRecord", "FatalCall", "SharedBase", "Strike"}
    never_encoded |= {"Example", "RolloutCandidate", "RolloutPolicy"}
    never_encoded |= {"RolloutCounts", "RolloutEvidence"}
    assert {each.__name__ for each in structs - struct_types([MESSAGEPACK, JSON])} == never_encoded


def test_the_values_inside_queue_names_and_item_ids_are_the_released_ones():
    assert (messages.ANY_DOMAIN, messages.QUARANTINE, messages.CHUNKS) == ("any", "(alone)", "(chunks)")
    assert list(Stage) == ["preprocess", "infer", "postprocess"]
    assert list(Blame) == ["none", "suspect", "killed", "hung"]
    assert {each.name: each.value for each in messages.Priority} == {"HIGH": 0, "NORMAL": 1, "LOW": 2}
    assert (messages.TOKENS, messages.TRUNCATED) == ("batchyard.tokens", "batchyard.truncated")
    assert messages.chunk_id("gateway-1", 26) == "gateway-1_0000001a"


def test_redis_holds_the_released_keys_and_fields(broker):
    """The names were read from a Redis after the release's clients had taken the same steps."""
    (streaming, answered, _), worker = broker.submit(3), broker.stage_client()
    worker.heartbeat(ProcessReport(Stage.PREPROCESS, "", {}))
    claim_front(worker, 2)
    worker.emit_chunks(worker.open_claim(), [streaming], [])
    worker.commit([Reply(answered)])
    worker.snapshot()
    broker.run(broker.gateway.send_command("pool", LoadCommand("id", True)))
    broker.run(broker.gateway.add_stats({}))
    with redis.Redis.from_url(broker.url, decode_responses=True) as client:
        keys = {re.sub(r"[0-9a-f]{12}(-\w+)?$", "ID", key): client.type(key) for key in client.scan_iter()}
        fields = sorted(client.hkeys(f"batchyard:item:{streaming}"))
    newer_keys = {"batchyard:newer:ID": "string", "batchyard:flows:revision": "hash"}
    assert (keys, fields) == (RELEASED["keys"] | newer_keys, RELEASED["item fields"])
