"""Measures the CPU time of a text in a list of 32 on /v1/embeddings, with a network that costs nothing.

The model has MiniLM's tokenizer and 384-wide vectors, which are sent as JSON floats. The baseline is the
cheapest way that the `tokenizers` library has to give the same ids: `encode_batch_fast` on each list, on one
thread, and then each encoding's `ids`. Its `encode`, one text at a time, is printed too. Redis's time is
compared with that under the released commit.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest import mock

from tokenizers import Encoding, Tokenizer

from benchmarks import checked_requests, corpus, references, stack, stand_ins
from benchmarks.checkpoints import MINILM_TOKENS
from benchmarks.scenario import Target
from benchmarks.speed import comparison, contestants, host_cost, workloads
from benchmarks.speed.contestants import BATCHYARD

TEXTS, CALLERS = 32, 16
RELEASE = "1c1a293"
TOKENIZER = "tokenizers, encode_batch_fast"


def run(options: comparison.ComparisonOptions) -> list[Target]:
    folder, texts = stand_ins.free_embedder(), corpus.texts()
    (vectors,) = references.vectors([folder], texts)
    spans = [slice(at, at + TEXTS) for at in range(0, len(texts) - TEXTS + 1, TEXTS)]
    requests = [
        checked_requests.of_openai_list("lists", texts[each], vectors[each], workloads.USUAL_COSINE)
        for each in spans
    ]
    resource = workloads.without_pool(stack.model("lists", f"file://{folder}"))
    workload = workloads.Workload("lists", CALLERS, requests, resource, env=stand_ins.ONE_THREAD)
    release = [contestants.start_commit(workload, RELEASE, RELEASE)] if options.includes("release") else []
    with (
        comparison.start_all(contestants.start_batchyard(workload), *release) as started,
        mock.patch.dict(os.environ, TOKENIZERS_PARALLELISM="false"),  # Threads would add to the baseline.
    ):
        baselines = _tokenizer_baselines(folder, [texts[each] for each in spans])
        results = host_cost.run_rounds(started, TEXTS, baselines, options)
    results.show("text")
    targets = [results.at_most(2.5, "lists, CPU time of the stack / the tokenizer", BATCHYARD, TOKENIZER)]
    if release:
        title = f"lists, CPU time of Redis / that at {RELEASE}"
        targets.append(results.at_most(0.2, title, BATCHYARD, RELEASE, stack.REDIS))
    return targets


def _tokenizer_baselines(folder: Path, lists: Sequence[list[str]]) -> dict[str, host_cost.Baseline]:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MINILM_TOKENS)

    def over_all_lists(encode: Callable[[list[str]], list[Encoding]]) -> host_cost.Baseline:
        return lambda: sum(len([each.ids for each in encode(texts)]) for texts in lists)

    return {
        TOKENIZER: over_all_lists(tokenizer.encode_batch_fast),
        "tokenizers, encode": over_all_lists(lambda texts: [tokenizer.encode(text) for text in texts]),
    }
