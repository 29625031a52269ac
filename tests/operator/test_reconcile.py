"""The loop on a simulated clock, with a real Redis and a cluster in memory."""

import asyncio
import copy

import pytest
import redis

from batchyard.broker.control import Control
from batchyard.broker.intake import Intake, Submission
from batchyard.broker.work import Work
from batchyard.errors import LoadError
from batchyard.messages import ANYWHERE, ModelState, Payload, Queue, Report, Stage
from batchyard.registry.pins import Pins
from batchyard_operator.cluster import ClusterError
from batchyard_operator.loop import Loop
from batchyard_operator.reconcile import Reconciler
from tests.operator.standins import COMMIT, MemoryCluster, make_settings, phase_of
from tests.servers import free_port, running_redis

LOADED = ModelState("loaded", task="feature-extraction")


class World:
    def __init__(self, url):
        self.url, self.now = url, 0.0
        self.cluster, self.hub_hangs = MemoryCluster(), False
        self.hub = {"hf://org/model": COMMIT}
        self.restart()

    def restart(self):
        pins = Pins(self._resolve, lambda lookup: self.hub_hangs or lookup())
        reconciler = Reconciler(make_settings(idleSeconds=10), self.cluster, Control(self.url), pins)
        self.loop = Loop(reconciler, lambda: self.now)
        self.cluster.on_change = self.loop.mark_dirty

    def tick(self, seconds=1):
        for _ in range(seconds):
            self.loop.tick()
            self.now += 1

    def declare(self, name, **spec):
        self.cluster.declare(name, **spec)
        self.tick()

    def phase(self, name):
        body = self.cluster.models[name]
        return phase_of(body["status"], body["metadata"]["generation"])

    def message(self, name):
        return self.cluster.models[name]["status"]["conditions"][0]["message"]

    def replicas(self, pool):
        return [self.cluster.stored[f"{pool}-{stage}"]["spec"]["replicas"] for stage in Stage]

    def registry(self):
        registry = self._intake(lambda intake: intake.registry())
        return registry and {model.name: model for model in registry.models}

    def start_pods(self, pool, state=LOADED):
        """Reports as the pods of the stored Deployments would."""
        for stage in Stage:
            (container,) = self.cluster.stored[f"{pool}-{stage}"]["spec"]["template"]["spec"]["containers"]
            template = next(
                each["value"] for each in container["env"] if each["name"] == "BATCHYARD_TEMPLATE"
            )
            report = Report(stage, template, {self.registry()[pool].revision.id: state})
            Work(self.url, None, pool, stage, "node").beat(report)
        self.tick()

    def submit(self, pool, count):
        queue = Queue(ANYWHERE, self.registry()[pool].revision.id, "text")

        async def submit(intake):
            items = {intake.new_item(): Payload(b"{}", json=b'"a"') for _ in range(count)}
            version = (await intake.registry()).version
            assert await intake.submit([Submission(version, pool, queue, 600, items)]) == [True]
            return list(items)

        return self._intake(submit)

    def cancel(self, items):
        self._intake(lambda intake: intake.cancel(items))

    def _intake(self, use):
        async def run():
            intake = Intake(self.url, None)
            try:
                return await use(intake)
            finally:
                await intake.close()

        return asyncio.run(run())

    def _resolve(self, source):
        if source not in self.hub:
            raise LoadError(f"{source} was not found")
        return f"{source}@{self.hub[source]}"


@pytest.fixture
def world(redis_url):
    return World(redis_url)


def test_a_model_gets_pods_becomes_ready_and_is_removed(world):
    world.declare("minilm", source="hf://org/model", aliases=["small"])
    assert world.replicas("minilm") == [1, 1, 1]
    assert world.registry()["minilm"].revision.source == f"hf://org/model@{COMMIT}"
    assert world.phase("minilm") == ("Reconciling", "Starting")
    world.start_pods("minilm")
    assert world.phase("minilm") == ("Ready", "Loaded")
    world.cluster.withdraw("minilm")
    world.tick()
    assert world.registry() == world.cluster.stored == {}


def test_an_unchanged_cluster_gets_no_writes(world):
    world.declare("minilm", source="hf://org/model")
    world.start_pods("minilm")
    world.cluster.writes.clear()
    world.tick(65)
    assert world.cluster.writes == []


def test_a_new_alias_is_served_by_the_same_pods(world):
    world.declare("minilm")
    world.start_pods("minilm")
    world.cluster.writes.clear()
    world.declare("minilm", aliases=["small"])
    assert world.registry()["minilm"].aliases == ["small"]
    assert world.cluster.writes == [("status", "minilm")]
    assert world.phase("minilm") == ("Ready", "Loaded")


def test_a_new_image_keeps_the_replicas_and_waits_for_its_own_pods(world):
    world.declare("minilm")
    world.start_pods("minilm")
    world.submit("minilm", 200)
    world.declare("minilm", dedicatedPool={"image": "mine:2"})
    assert world.replicas("minilm") == [4, 1, 1]
    assert world.phase("minilm") == ("Reconciling", "Starting")
    world.start_pods("minilm")
    assert world.phase("minilm") == ("Ready", "Loaded")


def test_a_backlog_adds_workers_and_idleness_removes_them(world):
    world.declare("minilm")
    world.declare("quiet")
    items = world.submit("minilm", 70)
    world.tick()
    assert (world.replicas("minilm"), world.replicas("quiet")) == ([3, 1, 1], [1, 1, 1])
    world.cancel(items)
    world.tick(9)
    assert world.replicas("minilm") == [3, 1, 1]
    world.tick()
    assert world.replicas("minilm") == [1, 1, 1]


def test_a_new_operator_keeps_the_commit_and_the_replicas(world):
    world.declare("minilm", source="hf://org/model")
    items = world.submit("minilm", 70)
    world.tick()
    world.cancel(items)
    before = copy.deepcopy((world.registry(), world.cluster.stored, world.cluster.models))
    world.hub["hf://org/model"] = "b" * 40
    world.restart()
    world.tick(5)
    assert (world.registry(), world.cluster.stored, world.cluster.models) == before
    world.declare("minilm", source="hf://org/model", revision="2")
    assert world.cluster.models["minilm"]["status"]["servingRevision"] == "b" * 40


def test_a_source_that_is_being_resolved_holds_its_requests(world):
    world.hub_hangs = True
    world.declare("minilm", source="hf://org/model")
    entry = world.registry()["minilm"]
    assert (entry.revision, entry.error) == (None, None)
    assert world.phase("minilm") == ("Reconciling", "Resolving")


def test_a_missing_source_stalls_until_it_appears(world):
    world.declare("minilm", source="hf://org/later")
    assert world.phase("minilm") == ("Stalled", "SourceFailed")
    assert world.registry()["minilm"].error == world.message("minilm") == "hf://org/later was not found"
    world.hub["hf://org/later"] = COMMIT
    world.tick(5)
    assert world.phase("minilm") == ("Reconciling", "Starting")


def test_a_failed_load_stalls_with_its_cause(world):
    world.declare("minilm")
    world.start_pods("minilm", ModelState("failed", error="file:///models/a does not exist"))
    assert world.phase("minilm") == ("Stalled", "LoadFailed")
    assert "does not exist" in world.message("minilm")


def test_the_newer_of_two_models_with_one_name_waits_its_turn(world):
    world.declare("older", aliases=["small"])
    world.declare("newer")
    world.declare("newer", aliases=["small"])
    assert world.phase("newer") == ("Stalled", "NameClash")
    assert list(world.registry()) == ["older"]
    assert set(world.cluster.stored) == {f"older-{stage}" for stage in Stage}
    world.cluster.withdraw("older")
    world.tick()
    assert list(world.registry()) == ["newer"]
    assert world.replicas("newer") == [1, 1, 1]


@pytest.mark.parametrize(("aliases", "reason"), [([], "DeploymentExists"), (["older"], "NameClash")])
def test_a_deployment_of_someone_else_is_left_alone(world, aliases, reason):
    world.declare("older")
    world.cluster.store({"metadata": {"name": "minilm-infer"}, "spec": {"replicas": 7}})
    world.cluster.writes.clear()
    world.declare("minilm", aliases=aliases)
    assert world.phase("minilm") == ("Stalled", reason)
    assert world.cluster.writes == [("status", "minilm")]


def test_an_invalid_spec_harms_no_other_model(world):
    world.declare("broken", dedicatedPool={"env": [{"value": "x"}]})
    world.declare("minilm")
    assert world.phase("broken") == ("Stalled", "InvalidSpec")
    assert list(world.registry()) == ["minilm"]


def test_a_refused_deployment_stalls_and_is_tried_again_slowly(world):
    world.cluster.refuse("minilm-infer", "exceeded quota")
    world.declare("minilm")
    world.tick(20)
    assert (world.phase("minilm"), world.message("minilm")) == (
        ("Stalled", "DeploymentRefused"),
        "exceeded quota",
    )
    assert world.cluster.writes.count(("apply", "minilm-infer")) == 1
    world.cluster.refused.clear()
    world.tick(10)
    assert world.phase("minilm") == ("Reconciling", "Starting")


def test_a_failed_write_is_logged_once_retried_and_holds_up_no_other_model(world, caplog):
    world.cluster.refused["first-infer"] = ClusterError("etcd timed out")
    world.declare("first")
    world.declare("second")
    assert world.replicas("second") == [1, 1, 1]
    assert caplog.text.count("etcd timed out") == 1
    world.cluster.refused.clear()
    world.tick()
    assert world.replicas("first") == [1, 1, 1]


@pytest.mark.parametrize("watched", [True, False])
def test_edited_and_deleted_deployments_are_put_right(world, watched):
    world.declare("minilm")
    world.tick()
    before = {name: body["spec"] for name, body in world.cluster.stored.items()}
    if not watched:
        world.cluster.on_change = lambda: None
    del world.cluster.stored["minilm-preprocess"]
    edited = copy.deepcopy(world.cluster.stored["minilm-infer"])
    edited["spec"]["template"]["spec"]["containers"][0]["image"] = "other"
    world.cluster.store(edited)
    world.tick(1 if watched else 30)
    assert {name: body["spec"] for name, body in world.cluster.stored.items()} == before


def test_a_model_that_is_being_deleted_gets_no_new_pods(world):
    world.declare("minilm")
    world.cluster.models["minilm"]["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    world.cluster.stored.clear()
    world.tick()
    assert world.registry() == world.cluster.stored == {}


def test_the_registry_is_not_touched_before_the_first_listing(world):
    world.declare("minilm")
    world.cluster.away = True
    world.restart()
    world.tick(3)
    assert list(world.registry()) == ["minilm"]


def test_an_emptied_redis_is_filled_even_while_the_api_server_is_away(world):
    world.declare("minilm")
    world.cluster.away = True
    with redis.Redis.from_url(world.url) as client:
        client.flushall()
    world.tick()
    assert list(world.registry()) == ["minilm"]


def test_without_redis_replicas_stay_and_the_loop_lives():
    port = free_port()
    with running_redis(port=port) as url:
        world = World(url)
        world.declare("minilm")
        world.submit("minilm", 70)
        world.tick()
    world.tick(150)
    assert world.replicas("minilm") == [3, 1, 1]
    assert world.phase("minilm") == ("Reconciling", "RedisUnavailable")
    assert not world.loop.stuck
    with running_redis(port=port):
        world.tick()
        assert list(world.registry()) == ["minilm"]
        assert world.replicas("minilm") == [3, 1, 1]


def test_a_loop_that_stops_turning_is_stuck(world):
    world.tick()
    world.now += 121
    assert world.loop.stuck
