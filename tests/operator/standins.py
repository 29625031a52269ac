"""What the operator's tests share: settings, resources, the rules of conditions, and a cluster in memory."""

import copy
import itertools
import json

from batchyard_operator.cluster import ClusterError, Refused
from batchyard_operator.objects import Deployment, Resource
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


def make_resource(status=None, generation=1, **spec):
    spec = {"source": "hf://org/model"} | spec
    return Resource("minilm", "uid-1", generation, "2026-01-01T00:00:00Z", False, spec, status or {})


def phase_of(status, generation):
    """Asserts the rules that every status keeps, and returns its true condition's type and reason."""
    conditions = status["conditions"]
    assert [condition["type"] for condition in conditions] == ["Ready", "Reconciling", "Stalled"]
    assert sorted(condition["status"] for condition in conditions) == ["False", "False", "True"]
    assert status["observedGeneration"] == generation
    for condition in conditions:
        assert condition["observedGeneration"] == generation
        assert condition["reason"].isalpha() and condition["message"] and condition["lastTransitionTime"]
    assert len({(condition["reason"], condition["message"]) for condition in conditions}) == 1
    true = next(condition for condition in conditions if condition["status"] == "True")
    assert true["type"] != "Ready" or status["servingRevision"]
    return true["type"], true["reason"]


class MemoryCluster:
    """Has the methods of `Cluster`, and others by which a test plays the user. `on_change` is the watch."""

    def __init__(self):
        self.models, self.stored, self.writes = {}, {}, []
        self.away = False
        self.refused = {}
        self.on_change = lambda: None
        self._serial = itertools.count(1)

    def declare(self, name, **spec):
        serial = next(self._serial)
        metadata = {
            "name": name,
            "uid": f"uid-{serial}",
            "generation": 0,
            "creationTimestamp": f"{serial:09}",
        }
        body = self.models.setdefault(name, {"metadata": metadata})
        body["spec"] = {"source": "file:///models/a"} | spec
        body["metadata"]["generation"] += 1
        self.on_change()

    def withdraw(self, name):
        del self.models[name]
        self.stored = {key: body for key, body in self.stored.items() if Deployment.of(body).model != name}
        self.on_change()

    def store(self, manifest):
        body = copy.deepcopy(manifest)
        old = self.stored.get(body["metadata"]["name"])
        if old:
            generation = old["metadata"]["generation"] + (old["spec"] != body["spec"])
            body["metadata"] |= {"uid": old["metadata"]["uid"], "generation": generation}
        else:
            body["metadata"] |= {"uid": f"uid-{next(self._serial)}", "generation": 1}
        self.stored[body["metadata"]["name"]] = body
        self.on_change()
        return Deployment.of(body)

    def resources(self):
        self._reach()
        return [Resource.of(copy.deepcopy(body)) for body in self.models.values()]

    def deployments(self):
        self._reach()
        return [Deployment.of(body) for body in self.stored.values()]

    def apply(self, manifest, *, force):
        self._write("apply", name := manifest["metadata"]["name"])
        if name in self.refused:
            raise self.refused[name]
        if name in self.stored and not force:
            raise ClusterError("conflict")
        return self.store(manifest)

    def refuse(self, name, message):
        self.refused[name] = Refused(message)

    def delete(self, deployment):
        self._write("delete", deployment.name)
        del self.stored[deployment.name]
        self.on_change()

    def write_status(self, resource, status):
        self._write("status", resource.name)
        self.models[resource.name]["status"] = json.loads(json.dumps(status))
        self.on_change()

    def _write(self, verb, name):
        self._reach()
        self.writes.append((verb, name))

    def _reach(self):
        if self.away:
            raise ClusterError("the API server cannot be reached")
