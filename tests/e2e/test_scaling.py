"""Tests that replicas follow the counts in Redis, down to zero, unless someone else scales the pool."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.e2e import cluster
from tests.e2e.traffic import Traffic, trace, traced

ASLEEP = {stage: {"minReplicas": 0} for stage in cluster.STAGES}


@contextmanager
def watching_replicas(pool):
    """Yield a list that gains (time, stage, replicas) at each change of the pool's Deployments."""
    line = '{.metadata.labels.app\\.kubernetes\\.io/component} {.spec.replicas}{"\\n"}'
    command = [
        "kubectl",
        "-n",
        cluster.NAMESPACE,
        "get",
        "deployments",
        "--watch",
        f"--output=jsonpath={line}",
    ]
    changes = []

    def read(lines):
        for stage, replicas in map(str.split, lines):
            changes.append((time.monotonic(), stage, int(replicas)))

    with (
        subprocess.Popen(
            [*command, f"--selector=batchyard.dev/pool={pool}"], stdout=subprocess.PIPE, text=True
        ) as watch,
        ThreadPoolExecutor(1) as thread,
    ):
        thread.submit(read, watch.stdout)
        try:
            cluster.until("the watch has begun", lambda: len(changes) >= 3)
            yield changes
        finally:
            watch.terminate()


def test_a_burst_grows_the_bottleneck_alone_and_idleness_takes_it_back(apply, gateway, record_property):
    # So little shared memory keeps nearly all of the backlog in front of preprocess, which is not to blame.
    infer = {"maxReplicas": 3, "targetRequests": 32}
    apply("burst", cluster.traced_model(idleSeconds=3, infer=infer, sharedMemory={"size": "16Mi"}))
    cluster.wait_for("burst", "Ready")
    cluster.roll_out(*(f"burst-{stage}" for stage in cluster.STAGES))

    def call(number):
        inputs = [number * 8 + each for each in range(8)]
        answers = cluster.answer(gateway.post("/models/burst", json={"inputs": inputs}))
        assert [each["y"] for each in answers] == [2 * each for each in inputs]
        return {each["pod"] for each in answers}

    with watching_replicas("burst") as changes:
        started = time.monotonic()
        with Traffic(call, callers=20) as burst:
            cluster.until("three pods share the work", lambda: len(set().union(*burst.results)) == 3)
        with traced(gateway, "burst", callers=1):
            cluster.until(
                "it is back", lambda: [len(each) for each in cluster.nodes_of("burst")] == [1, 1, 1]
            )
    decided_at, first = next((at, count) for at, stage, count in changes if stage == "infer" and count > 1)
    record_property("From a burst to three infer replicas", f"{decided_at - started:.1f} s")
    assert first == 3 and decided_at - started < 3
    assert max(count for _, stage, count in changes if stage != "infer") <= 2, (
        "one for each node, and no more"
    )
    assert "infer from 1 to 3" in cluster.describe("burst")[1]


def test_a_pool_sleeps_and_wakes_twice_though_its_start_outlasts_its_idle_time(
    apply, gateway, record_property
):
    spec = cluster.traced_model(idleSeconds=1, **ASLEEP)
    spec["custom"]["options"] = {"load_seconds": 3}
    apply("sleeper", spec)
    for round in (1, 2):
        cluster.until(
            "it sleeps", lambda: cluster.reason("sleeper") == "Asleep" and not cluster.pods("sleeper")
        )
        assert cluster.conditions("sleeper")["Ready"]["status"] == "True"
        with traced(gateway, "sleeper") as flow:
            assert cluster.replicas("sleeper") == [1, 1, 1]
        record_property(f"Waking, round {round}, with a load of 3 s", str(flow))


def test_replicas_that_are_left_to_another_scaler_stay_as_it_sets_them(apply, gateway):
    apply("steered", cluster.traced_model(idleSeconds=0, preprocess={"minReplicas": 2}))
    cluster.wait_for("steered", "Ready")
    cluster.edit_pool("steered", autoscaling="external", preprocess={"minReplicas": 1})
    assert cluster.replicas("steered") == [2, 1, 1]

    cluster.kubectl("scale", "deployment/steered-postprocess", "--replicas=2")
    cluster.edit_pool("steered", postprocess={"resources": {"requests": {"cpu": "10m"}}})
    trace(gateway, "steered", 3)
    assert cluster.replicas("steered") == [2, 1, 2]

    cluster.edit_pool("steered", autoscaling="builtin")
    cluster.until("the operator has them again", lambda: cluster.replicas("steered") == [1, 1, 1])
