"""Text and image models beside float32 on the CPU."""

import statistics

import numpy as np

from benchmarks import checked_requests, corpus, references, stack
from benchmarks.cuda import checkpoints, client, expected
from benchmarks.scenario import ScenarioOptions, Target, ms
from benchmarks.stack import Stack


def run(options: ScenarioOptions) -> list[Target]:
    def model(name: str, checkpoint: str = "", **spec: object) -> stack.Document:
        return stack.model(name, checkpoints.source(checkpoint or name, options), engine="torch", **spec)

    models = [
        *map(model, ("bert", "clip", "overflowing")),
        model("resnet", parameters={"top_k": 1000}),
        model("bert-bfloat16", "bert", precision="bfloat16"),
        model("overflowing-float16", "overflowing", precision="float16"),
        model("t5", precision="float16"),
    ]
    with stack.serving(stack.pool(), *models) as server:
        checks = first_calls, bert, resnet, clip, overflow, t5, unknown_token
        return client.run_checks(checks, server, options)


def texts() -> list[str]:
    """Return texts of mixed length, of which the last is cut to the model's limit."""
    return [*corpus.texts()[:23], " ".join(corpus.texts()[100:140])]


def first_calls(server: Stack, options: ScenarioOptions) -> list[Target]:
    """Time a model's first request, and each length of text as it first comes and as it comes again."""
    server.load("bert")
    lengths = [checked_requests.of_json("bert", "the " * words, bool) for words in range(5, 45)]
    first, *new = (each.latency for each in server.send(*lengths))
    fresh, usual = statistics.median(new), statistics.median(each.latency for each in server.send(*lengths))
    beside = f"beside {usual * 1000:.1f} ms later"
    return [
        Target("the first request", f"{ms(first)}, {beside}", "at most 100 ms more", first <= usual + 0.1),
        Target(
            "a new shape", f"{fresh * 1000:.1f} ms, {beside}", "at most 1.25 times", fresh <= 1.25 * usual
        ),
    ]


def embeds(
    server: Stack, options: ScenarioOptions, model: str, checkpoint: str, least: float = 0.999
) -> Target:
    (wanted,) = references.vectors([checkpoints.folder(checkpoint, options)], texts())
    return expected.compare(model, client.answers(server, model, texts()), wanted, least)


def bert(server: Stack, options: ScenarioOptions) -> list[Target]:
    return [embeds(server, options, model, "bert") for model in ("bert", "bert-bfloat16")]


def resnet(server: Stack, options: ScenarioOptions, name: str = "resnet") -> list[Target]:
    photos = checkpoints.photos()
    wanted = expected.log_scores(checkpoints.folder(name, options), photos)
    by_label = [{e["label"]: e["score"] for e in each} for each in client.answers(server, name, photos)]
    found = np.log([[scores[f"LABEL_{at}"] for at in range(1000)] for scores in by_label])
    return [expected.compare(name, *(each - each.mean(1, keepdims=True) for each in (found, wanted)))]


def clip(server: Stack, options: ScenarioOptions) -> list[Target]:
    captions, photos = checked_requests.short_texts()[:8], checkpoints.photos()
    for_texts, for_photos = expected.clip_vectors(checkpoints.folder("clip", options), captions, photos)
    return [
        expected.compare("clip, texts", client.answers(server, "clip", captions), for_texts),
        expected.compare("clip, photos", client.answers(server, "clip", photos), for_photos),
    ]


def overflow(server: Stack, options: ScenarioOptions) -> list[Target]:
    reply = client.post(server, "overflowing-float16", "Hello")
    is_refused = reply.is_server_error and "precision" in reply.text
    return [
        embeds(server, options, "overflowing", "overflowing"),
        Target("an overflow in float16", client.describe(reply), "an error that names the cause", is_refused),
    ]


def t5(server: Stack, options: ScenarioOptions) -> list[Target]:
    return [embeds(server, options, "t5", "t5")]


def unknown_token(server: Stack, options: ScenarioOptions) -> list[Target]:
    reply = client.post(server, "overflowing", f"Hello {checkpoints.UNKNOWN_TOKEN}")
    return [Target("a token with no embedding", client.describe(reply), "a 422", reply.status_code == 422)]
