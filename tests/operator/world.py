"""Runs the operator on a simulated clock, with a real Redis, a fake API server and fake stage processes."""

import asyncio
import secrets
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import redis

from batchyard.broker.control_client import ControlClient
from batchyard.broker.gateway_client import GatewayClient
from batchyard.broker.rollout_client import RolloutClient
from batchyard.broker.stage_client import StageClient
from batchyard.broker.submission import Submission, SubmitResult
from batchyard.messages import (
    ANY_DOMAIN,
    LoadCommand,
    ModelState,
    Payload,
    ProcessReport,
    Queue,
    RolloutCounts,
    RolloutPhase,
    SourceResolution,
    Stage,
)
from batchyard_operator.kube.client import ApiUnreachable
from batchyard_operator.kube.election import LeaderElection
from batchyard_operator.kube.objects import TEMPLATE_LABEL, Deployment, Kind
from batchyard_operator.kube.secret_poller import SecretPoller
from batchyard_operator.loop import ReconcileLoop
from batchyard_operator.reconciler import Reconciler
from tests.operator.fakes import COMMIT, FakeCluster, FakeLeases, condition_of, make_settings


class FakeStage:
    """Sends the heartbeats that a stage process would, given the registry and its own pod template."""

    def __init__(self, world, pool, stage):
        self._world, self.pool, self.stage = world, pool, stage
        self.deployment = Deployment.from_json(world.cluster.stored[f"{pool}-{stage}"])
        self.client = StageClient(world.url, None, pool, stage, "node", secrets.token_hex(6))
        self._checked, self.report_fields = {}, {}
        self.unloadable = set()
        """The sources that this process alone fails to load."""

    def heartbeat(self, entries):
        drafts = [each.draft for each in entries if self._is_ours(each.draft)]
        if self.stage is Stage.PREPROCESS:
            known = {id: checked for id, checked in self._checked.items() if not checked.error}
            self._checked = {each.id: known.get(each.id) or self._check_draft(each) for each in drafts}
        wanted = [each for entry in entries for each in (entry.pinned and entry.revision, entry.successor)]
        models = {each.id: self._load(each.source) for each in wanted if self._is_ours(each)}
        self.client.heartbeat(
            ProcessReport(
                self.stage,
                self.deployment.template_hash,
                models,
                checked=self._checked,
                mounted_pvcs=self.deployment.source_pvcs,
                **self.report_fields,
            )
        )

    def _is_ours(self, revision):
        return revision and revision.pool == self.pool

    def _check_draft(self, draft):
        checked = self._check(draft.source)
        if checked.error or not draft.custom_source:
            return checked
        code = self._check(draft.custom_source)
        return code if code.error else SourceResolution(checked.source, custom_source=code.source)

    def _check(self, source):
        hub = self._world.hub
        if source.startswith("hf://") and "@" not in source:
            self._world.lookups[source] += 1
            if source not in hub:
                return SourceResolution(error=f"{source} was not found")
            source = f"{source}@{hub[source]}"
        return (
            SourceResolution(error=error)
            if (error := self._unmounted(source))
            else SourceResolution(source, "feature-extraction")
        )

    def _load(self, source):
        if error := self._unmounted(source):
            return ModelState("failed", error)
        if source in self.unloadable:
            return ModelState("failed", "another version of the library saved it")
        if self.stage is Stage.INFER and "broken" in source and not self._world.is_disk_repaired:
            return ModelState("failed", "the weights are cut short")
        slow = self.stage is Stage.INFER and source in self._world.slow
        return ModelState("loading") if slow else ModelState("loaded", loads=1)

    def _unmounted(self, source):
        lacking = source.startswith("pvc://") and source.split("/")[2] not in self.deployment.source_pvcs
        return f"{source} does not exist" if lacking else None


class World:
    """An operator and everything around it. Each `tick` runs one pass and advances the clock by a second."""

    def __init__(self, url):
        self.url, self.now = url, 0.0
        self.cluster, self.pods = FakeCluster(), []
        self.leases = FakeLeases()
        self.hub, self.lookups = {"hf://org/model": COMMIT}, Counter()
        self.slow = set()
        """The sources that infer is still loading."""
        self.is_disk_repaired = False
        """Until it is, a source with `broken` in its name fails to load."""
        self.has_gateway, self.examples_run = True, []
        """A fake gateway runs the examples. They fail if `wrong` is in the source or in the parameters."""
        self.restart()

    def restart(self):
        self.secret_poller, settings = SecretPoller(self.cluster, self.clock), make_settings(idleSeconds=10)
        self.election = LeaderElection(self.leases, "operator", self.clock)
        reconciler = Reconciler(
            settings, self.cluster, ControlClient(self.url), self.secret_poller, self.election, self.clock
        )
        self.loop = ReconcileLoop(reconciler, self.clock)
        self.cluster.watch = self.loop.on_watch_event

    def clock(self):
        return self.now

    def empty_redis(self):
        with redis.Redis.from_url(self.url) as client:
            client.flushall()

    def tick(self, seconds=1):
        for _ in range(seconds):
            entries = list((self.registry() or {}).values()) if self.pods else []
            for pod in self.pods:
                pod.heartbeat(entries)
            self._run_examples([each.candidate for each in entries if each.candidate and self.has_gateway])
            self.secret_poller.poll(sleep=lambda seconds: None)
            self.busy = self.run_pass()
            self.now += 1

    def run_pass(self):
        with suppress(ApiUnreachable):
            self.election.step()
        return self.loop.tick()

    def settle(self):
        """Run long enough for a draft to be published, checked, loaded, tested and reported."""
        self.tick(4)

    def declare(self, name, **spec):
        self.cluster.put(Kind.MODEL, name, spec={"source": "file:///models/a"} | spec)
        self.tick()

    def serve(self, name, **spec):
        """Declare a model and let its rollout finish. If it has a dedicated pool, start that pool."""
        self.declare(name, **spec)
        if "pool" not in spec:
            self.start_pods(name)
        self.settle()

    def declare_pool(self, name, **spec):
        self.cluster.put(Kind.POOL, name, spec=spec)
        self.tick()

    def start_pods(self, pool, *, keep_old=False):
        """Start a fake process for each of the pool's stored Deployments."""
        if not keep_old:
            self.stop_pods(pool)
        self.pods += [FakeStage(self, pool, stage) for stage in Stage]
        self.tick(2)

    def put_pod(self, pool, stage, name, node="a", *, ready=True, age=0, **status):
        """Create or update a Pod object of the stored Deployment. It sends no heartbeat."""
        template = self.cluster.stored[f"{pool}-{stage}"]["spec"]["template"]
        digest = template["metadata"]["labels"][TEMPLATE_LABEL]
        created = (datetime.now(UTC) - timedelta(seconds=age)).isoformat()
        owners = [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": f"{pool}-{stage}-{digest}"}]
        old = self.cluster.objects[Kind.POD].get(name)
        metadata = (
            {} if old else template["metadata"] | {"ownerReferences": owners, "creationTimestamp": created}
        )
        spec = (old or template)["spec"] | {"nodeName": node}
        status = {"conditions": [{"type": "Ready", "status": str(ready)}]} | status
        self.cluster.put(Kind.POD, name, metadata=metadata, spec=spec, status=status)

    def put_unschedulable_pod(self, pool, stage, name, age=0):
        why = "0/2 nodes are available: 2 Insufficient nvidia.com/gpu. preemption: 0/2 nodes are available"
        condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": why}
        self.put_pod(pool, stage, name, None, age=age, conditions=[condition])

    def stop_pods(self, pool):
        for pod in [pod for pod in self.pods if pod.pool == pool]:
            pod.client.deregister()
            self.pods.remove(pod)

    def events(self, reason):
        return [each["message"] for each in self.cluster.events.values() if each["reason"] == reason]

    def status(self, name, kind=Kind.MODEL):
        return self.cluster.objects[kind][name]["status"]

    def condition(self, name, kind=Kind.MODEL):
        return condition_of(
            self.status(name, kind), self.cluster.objects[kind][name]["metadata"]["generation"]
        )

    def message(self, name, kind=Kind.MODEL):
        return self.status(name, kind)["conditions"][0]["message"]

    def replicas(self, pool):
        return [self.cluster.stored[f"{pool}-{stage}"]["spec"]["replicas"] for stage in Stage]

    def deployments(self, pool):
        """Return the pool's Deployments. Two results are equal only if none was edited in between."""
        names = [f"{pool}-{stage}" for stage in Stage]
        return [
            Deployment.from_json(self.cluster.stored[name]) for name in names if name in self.cluster.stored
        ]

    def registry(self):
        registry = self._as_gateway(lambda gateway: gateway.read_registry())
        return registry and {model.name: model for model in registry.models}

    def serving(self, name):
        """Return the revision that requests go to."""
        return self.registry()[name].revision

    def submit(self, name, count):
        revision = self.serving(name)
        queue = Queue(ANY_DOMAIN, revision.id, "text")

        async def submit(gateway):
            items = {gateway.new_item_id(): Payload(b"{}", json=b'"a"') for _ in range(count)}
            version = (await gateway.read_registry()).version
            (receipt,) = await gateway.submit([Submission(version, revision.pool, queue, 600, items)])
            assert receipt.result is SubmitResult.ACCEPTED
            return list(items)

        return self._as_gateway(submit)

    def request_load(self, name):
        revision = self.serving(name)
        self._as_gateway(
            lambda gateway: gateway.send_command(revision.pool, LoadCommand(revision.id, load=True))
        )

    def cancel(self, items):
        self._as_gateway(lambda gateway: gateway.cancel(items))

    def add_counts(self, name, **counts):
        """Record what live traffic has shown about a model's candidate, as a gateway does."""
        id = self.registry()[name].candidate.id
        self._with_evidence(lambda client: client.add(id, RolloutCounts(**counts)))

    def _run_examples(self, candidates):
        running = {pod.pool for pod in self.pods}
        due = [
            each
            for each in candidates
            if each.phase is RolloutPhase.EXAMPLES and each.revision.pool in running
        ]

        async def run(client):
            for each in due:
                if await client.lease_examples(each.id):
                    is_wrong = "wrong" in each.revision.source or "wrong" in each.parameters
                    await client.record_examples(each.id, "example 1 failed" if is_wrong else None)
                    self.examples_run.append(each.name)

        if due:
            self._with_evidence(run)

    def _with_evidence(self, use):
        async def run(gateway):
            client = RolloutClient(gateway.connections)
            try:
                await use(client)
            finally:
                await client.close()

        self._as_gateway(run)

    def _as_gateway(self, use):
        async def run():
            gateway = GatewayClient(self.url, None)
            try:
                return await use(gateway)
            finally:
                await gateway.close()

        return asyncio.run(run())
