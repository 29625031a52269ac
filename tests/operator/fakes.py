"""Builds settings and resources for the operator's tests, and fakes the API server in memory."""

import copy
import itertools
import json
from datetime import UTC, datetime

from batchyard_operator.kube.client import ApiConflict, ApiRefused, ApiUnreachable
from batchyard_operator.kube.objects import WATCHED, CustomResource, Kind, ObjectMeta, owner_of
from batchyard_operator.settings import OperatorSettings

COMMIT = "a" * 40


def make_settings(**defaults):
    return OperatorSettings(
        namespace="team",
        redis_url="redis://batchyard-redis:6379/0",
        redis_secret="batchyard-redis",
        shm_claim="batchyard-shm",
        pool_defaults=json.dumps({"image": "batchyard:1"} | defaults),
    )


def make_resource(spec=None, status=None, generation=1, kind=Kind.MODEL):
    meta = ObjectMeta("uid-1", generation, False)
    return CustomResource(kind, "minilm", meta, "2026-01-01T00:00:00Z", spec or {}, status or {})


def condition_of(status, generation):
    """Assert the invariants of every status, and return its True condition's type and reason."""
    conditions = status["conditions"]
    assert [condition["type"] for condition in conditions] == ["Ready", "Reconciling", "Stalled"]
    assert sorted(condition["status"] for condition in conditions) == ["False", "False", "True"]
    assert status["observedGeneration"] == generation
    for condition in conditions:
        assert condition["observedGeneration"] == generation
        assert condition["reason"].isalpha() and condition["message"] and condition["lastTransitionTime"]
    assert len({(condition["reason"], condition["message"]) for condition in conditions}) == 1
    true = next(condition for condition in conditions if condition["status"] == "True")
    assert true["type"] != "Ready" or "models" in status or status["servingRevision"]
    return true["type"], true["reason"]


def _as_stored(value):
    """Pass a value through JSON and drop its nulls, as the API server does."""
    return json.loads(
        json.dumps(value), object_hook=lambda each: {k: v for k, v in each.items() if v is not None}
    )


class FakeCluster:
    """Has the methods of `KubeClient`, and more for a test to act as the user. Changes call `watch`."""

    def __init__(self):
        self.objects = {kind: {} for kind in Kind}
        self.stored = self.objects[Kind.DEPLOYMENT]
        self.reads, self.writes, self.events = [], [], {}
        self.unreachable = False
        self.refused = {}
        self.undeclared = set()
        """The fields of a status that an outdated CRD lacks."""
        self.unreadable = {}
        """The errors that reads raise, by an object's name or a kind's plural."""
        self.watch = lambda kind, metadata, deleted: None
        self.on_write = lambda: None
        self._serial = itertools.count(1)

    def put(self, kind, name, /, **fields):
        """Create the object, or replace these fields of it."""
        serial = next(self._serial)
        metadata = {"name": name, "uid": f"uid-{serial}", "creationTimestamp": f"{serial:09}"}
        body = self.objects[kind].setdefault(name, {"metadata": metadata})
        fields = _as_stored(fields)
        if "spec" in fields and fields["spec"] != body.get("spec"):
            body["metadata"]["generation"] = body["metadata"].get("generation", 0) + 1
        body |= fields | {"metadata": body["metadata"] | fields.get("metadata", {})}
        body["metadata"]["resourceVersion"] = str(serial)
        self._notify_watch(kind, body, deleted=False)
        return body

    def remove(self, kind, name):
        """Delete an object and what it owns, as the garbage collector would."""
        self._notify_watch(kind, self.objects[kind].pop(name), deleted=True)
        for each in (Kind.DEPLOYMENT, Kind.PDB):
            for owned, body in list(self.objects[each].items()):
                if owner_of(body["metadata"]) == (kind.title, name):
                    self.remove(each, owned)

    def start_deleting(self, kind, name):
        self.put(kind, name, metadata={"deletionTimestamp": datetime.now(UTC).isoformat()})

    def refuse(self, name, message):
        self.refused[name] = ApiRefused(message)

    def list(self, kind, *, metadata_only=False, selector=""):
        self._reach(self.reads, "list metadata" if metadata_only else "list", kind.plural)
        labels = dict(each.split("=") for each in selector.split(",") if each).items()
        bodies = [
            each
            for each in self.objects[kind].values()
            if labels <= each["metadata"].get("labels", {}).items()
        ]
        return _as_stored([{"metadata": each["metadata"]} if metadata_only else each for each in bodies])

    def get(self, kind, name):
        self._reach(self.reads, "get", name)
        return copy.deepcopy(self.objects[kind].get(name))

    def events_of(self, uid):
        self._reach(self.reads, "list", "events")
        return [each for each in self.events.values() if each["involvedObject"]["uid"] == uid]

    def apply(self, manifest, *, force):
        """Apply a manifest. Field ownership is faked only for replicas; the cluster tests cover the rest."""
        self._write("apply", name := manifest["metadata"]["name"])
        kind, spec = Kind.of_manifest(manifest), manifest["spec"]
        old = self.objects[kind].get(name)
        if old and not force:
            raise ApiConflict("conflict")
        ours = {"f:spec": {"f:replicas": {}} if "replicas" in spec else {}}
        record = [{"manager": "batchyard-operator", "operation": "Apply", "fieldsV1": ours}]
        if kind is Kind.DEPLOYMENT and "replicas" not in spec:
            is_held = old and "f:replicas" not in str(old["metadata"]["managedFields"])
            spec = spec | {"replicas": old["spec"]["replicas"] if is_held else 1}
        metadata = manifest["metadata"] | {"managedFields": record}
        return copy.deepcopy(self.put(kind, name, metadata=metadata, spec=spec))

    def set_replicas(self, deployment, replicas):
        self._write("scale", deployment.name)
        return self.scale(deployment.name, replicas)

    def scale(self, name, replicas):
        spec = self.stored[name]["spec"] | {"replicas": replicas}
        return copy.deepcopy(self.put(Kind.DEPLOYMENT, name, spec=spec, metadata={"managedFields": []}))

    def patch(self, kind, name, metadata):
        self._write("patch", name)
        old = self.objects[kind][name]["metadata"]
        merged = {key: old.get(key, {}) | value for key, value in metadata.items()}
        return copy.deepcopy(self.put(kind, name, metadata=merged))

    def create(self, event):
        self._reach([], "create", name := event["metadata"]["name"])
        if self.events.setdefault(name, event) is not event:
            raise ApiConflict("already exists")

    def delete(self, kind, name, uid, *, pods_first=False):
        self._write("delete", name)
        self.remove(kind, name)

    def evict(self, pod, uid):
        self._write("evict", pod)
        self.remove(Kind.POD, pod)

    def write_status(self, resource, status):
        self._write("status", resource.name)
        if unknown := sorted(self.undeclared & status.keys()):
            cause = f".status.{unknown[0]}: field not declared in schema"
            raise ApiRefused(f"failed to create typed patch object (team/{resource.name}): {cause}")
        self.put(resource.kind, resource.name, status=status)

    def _notify_watch(self, kind, body, *, deleted):
        if kind in WATCHED:
            self.watch(kind, body["metadata"], deleted=deleted)

    def _write(self, verb, name):
        self._reach(self.writes, verb, name)
        self.on_write()
        if name in self.refused:
            raise self.refused[name]

    def _reach(self, calls, *call):
        if self.unreachable:
            raise ApiUnreachable("the API server cannot be reached")
        calls.append(call)
        if calls is self.reads and call[1] in self.unreadable:
            raise self.unreadable[call[1]]


class FakeLeases(FakeCluster):
    """An API server for the election alone, which refuses stale writes as the real one does."""

    def create(self, body):
        self._write("create", name := body["metadata"]["name"])
        if name in self.objects[Kind.LEASE]:
            raise ApiConflict("already exists")
        return copy.deepcopy(self.put(Kind.LEASE, name, spec=body["spec"]))

    def replace(self, body):
        self._write("replace", name := body["metadata"]["name"])
        if (
            self.objects[Kind.LEASE][name]["metadata"]["resourceVersion"]
            != body["metadata"]["resourceVersion"]
        ):
            raise ApiConflict("the object has been modified")
        return copy.deepcopy(self.put(Kind.LEASE, name, spec=body["spec"]))
