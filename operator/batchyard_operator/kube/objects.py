"""What the operator knows about the cluster's objects, read from their JSON."""

import base64
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import Enum
from typing import NamedTuple, Self

import msgspec

from batchyard.messages import Stage
from batchyard.registry.keys import digests
from batchyard.registry.revisions import config_map_source
from batchyard.registry.rollouts import RevisionRecord
from batchyard.resources import specs
from batchyard_operator.kube import managed_fields

Json = managed_fields.Json
ResourceKey = tuple[str, str]
"""A resource's kind and name."""

SERVING = "serving"
CLAIMS_DIR = "/claims"
TEMPLATE_VARIABLE = "BATCHYARD_TEMPLATE"
GPU = "nvidia.com/gpu"

POOL_LABEL = "batchyard.dev/pool"
TEMPLATE_LABEL = "batchyard.dev/template"
COMPONENT_LABEL = "app.kubernetes.io/component"
MANAGED_LABEL = "app.kubernetes.io/managed-by"
OUR_PODS = f"{MANAGED_LABEL}={managed_fields.MANAGER}"

_POD_NAME = re.compile(r'^pods "[^"]*" is forbidden: ')
"""It is another at each try."""


class Kind(Enum):
    MODEL = specs.API_VERSION, specs.KIND, specs.PLURAL
    POOL = specs.API_VERSION, specs.POOL_KIND, specs.POOL_PLURAL
    DEPLOYMENT = "apps/v1", "Deployment", "deployments"
    CLAIM = "v1", "PersistentVolumeClaim", "persistentvolumeclaims"
    CONFIG_MAP = "v1", "ConfigMap", "configmaps"
    POD = "v1", "Pod", "pods"
    BUDGET = "policy/v1", "PodDisruptionBudget", "poddisruptionbudgets"
    SECRET = "v1", "Secret", "secrets"
    EVENT = "v1", "Event", "events"

    def __init__(self, api_version: str, title: str, plural: str) -> None:
        self.api_version, self.title, self.plural = api_version, title, plural

    @classmethod
    def of(cls, body: Json) -> "Kind":
        return next(kind for kind in cls if kind.title == body["kind"])


WATCHED = tuple(kind for kind in Kind if kind not in (Kind.SECRET, Kind.EVENT))


class ObjectVersion(NamedTuple):
    """Changes whenever an object does in a way that matters here, and not with a resource's status."""

    uid: str
    version: int | str
    deleting: bool

    @classmethod
    def of(cls, kind: Kind, metadata: Json) -> Self:
        has_generations = kind in (Kind.MODEL, Kind.POOL, Kind.BUDGET)
        version = metadata.get("generation", 0) if has_generations else metadata["resourceVersion"]
        return cls(metadata["uid"], version, "deletionTimestamp" in metadata)


def deployment_name(pool: str, stage: Stage) -> str:
    return f"{pool}-{stage}"


def selector(pool: str, stage: Stage) -> dict[str, str]:
    return {POOL_LABEL: pool, COMPONENT_LABEL: stage.value}


def owner_of(metadata: Json) -> ResourceKey | None:
    """The key of the resource that controls an object, if one does."""
    for each in metadata.get("ownerReferences", []):
        if each.get("controller") and each["apiVersion"] == specs.API_VERSION:
            return each["kind"], each["name"]
    return None


def template_of(pod_spec: Json) -> str:
    """What the pod puts in its reports."""
    variables = (each for container in pod_spec["containers"] for each in container.get("env", []))
    return next((each.get("value", "") for each in variables if each["name"] == TEMPLATE_VARIABLE), "")


@dataclass
class CustomResource:
    """An `InferenceModel` or a `ModelPool` as it is stored. Its spec has not been checked."""

    kind: Kind
    name: str
    stamp: ObjectVersion
    created: str
    spec: Json
    status: Json
    """As it was last read or written."""

    @classmethod
    def of(cls, kind: Kind, body: Json) -> Self:
        metadata = body["metadata"]
        return cls(
            kind=kind,
            name=metadata["name"],
            stamp=ObjectVersion.of(kind, metadata),
            created=metadata["creationTimestamp"],
            spec=body.get("spec", {}),
            status=body.get("status", {}),
        )

    @property
    def generation(self) -> int:
        return int(self.stamp.version)

    @property
    def key(self) -> ResourceKey:
        """By name, not by uid: a resource that is deleted and at once made again inherits the old pods."""
        return self.kind.title, self.name

    @property
    def reference(self) -> Json:
        kind = self.kind
        return {"apiVersion": kind.api_version, "kind": kind.title, "name": self.name, "uid": self.stamp.uid}


@dataclass(frozen=True)
class Deployment:
    """Two are equal if no one has edited it in between, whatever has become of its pods."""

    name: str
    stamp: ObjectVersion = field(compare=False)
    edition: tuple[str, int, bool]
    labels: dict[str, str]
    replicas: int
    max_unavailable: int
    owner: ResourceKey | None
    template: str
    """Of its latest rollout."""
    claims: frozenset[str]
    """Those that its pods mount as sources."""
    refusal: str | None = field(compare=False)
    """Why its pods cannot be created."""
    has_our_replicas: bool = field(compare=False)
    reclaimed_fields: list[Json] | None = field(compare=False)

    @classmethod
    def of(cls, body: Json) -> Self:
        metadata, spec = body["metadata"], body["spec"]
        stamp, pod = ObjectVersion.of(Kind.DEPLOYMENT, metadata), spec["template"]["spec"]
        unavailable = spec.get("strategy", {}).get("rollingUpdate", {}).get("maxUnavailable")
        return cls(
            name=metadata["name"],
            stamp=stamp,
            edition=(stamp.uid, metadata["generation"], stamp.deleting),
            labels=metadata.get("labels", {}),
            replicas=spec["replicas"],
            max_unavailable=unavailable if isinstance(unavailable, int) else 0,
            owner=owner_of(metadata),
            template=template_of(pod),
            claims=_claims_of(pod),
            refusal=_refusal_of(body),
            has_our_replicas=managed_fields.sets_replicas(metadata.get("managedFields", [])),
            reclaimed_fields=managed_fields.reclaimed(metadata.get("managedFields", [])),
        )


def _claims_of(pod_spec: Json) -> frozenset[str]:
    mounts = (each for container in pod_spec["containers"] for each in container.get("volumeMounts", []))
    folders = (each["mountPath"].rpartition("/") for each in mounts)
    return frozenset(name for parent, _, name in folders if parent == CLAIMS_DIR)


def _refusal_of(deployment: Json) -> str | None:
    status = deployment.get("status", {})
    if status.get("observedGeneration") == deployment["metadata"]["generation"]:
        for each in status.get("conditions", []):
            if each["type"] == "ReplicaFailure":
                return _POD_NAME.sub("", each.get("message", "")).rstrip(".")
    return None


@dataclass(frozen=True)
class DisruptionBudget:
    name: str
    stamp: ObjectVersion
    owner: ResourceKey | None
    selector: Json | None

    @classmethod
    def of(cls, body: Json) -> Self:
        metadata = body["metadata"]
        stamp = ObjectVersion.of(Kind.BUDGET, metadata)
        return cls(metadata["name"], stamp, owner_of(metadata), body.get("spec", {}).get("selector"))

    def selects(self, labels: dict[str, str]) -> bool:
        def holds(term: Json) -> bool:
            is_there = (
                labels.get(term["key"]) in term["values"] if term.get("values") else term["key"] in labels
            )
            return is_there == (term["operator"] in ("In", "Exists"))

        return (
            self.selector is not None
            and self.selector.get("matchLabels", {}).items() <= labels.items()
            and all(map(holds, self.selector.get("matchExpressions", [])))
        )


@dataclass(frozen=True)
class PersistentVolumeClaim:
    stamp: ObjectVersion
    is_bound: bool
    is_for_one_node: bool

    @classmethod
    def of(cls, body: Json) -> Self:
        modes = body.get("spec", {}).get("accessModes", [])
        return cls(
            ObjectVersion.of(Kind.CLAIM, body["metadata"]),
            body.get("status", {}).get("phase") == "Bound",
            not any(mode.endswith("Many") for mode in modes),
        )


@dataclass(frozen=True)
class ConfigMap:
    stamp: ObjectVersion
    source: str
    """The one that stands for just these files."""
    files: dict[str, bytes]

    @classmethod
    def of(cls, body: Json) -> Self:
        files = {name: text.encode() for name, text in body.get("data", {}).items()}
        files |= {name: base64.b64decode(text) for name, text in body.get("binaryData", {}).items()}
        metadata = body["metadata"]
        return cls(
            ObjectVersion.of(Kind.CONFIG_MAP, metadata), config_map_source(metadata["name"], files), files
        )


@dataclass(frozen=True)
class SecretKeys:
    """All that is kept of a Secret: its digests, or why there are none and what to do about it."""

    digests: tuple[str, ...] = field(default=(), repr=False)
    fault: str | None = None

    @classmethod
    def of(cls, name: str, body: Json | None) -> Self:
        if body is None:
            remedy = f"kubectl create secret generic {name} --from-literal=key=YOUR_KEY"
            return cls(fault=f"there is no Secret {name} in this namespace. Run: {remedy}")
        if "deletionTimestamp" in body["metadata"]:
            return cls(fault=f"the Secret {name} is being deleted. Create it again, or name another")
        if found := digests(map(base64.b64decode, (body.get("data") or {}).values())):
            return cls(found)
        return cls(fault=f"the Secret {name} holds no key. Give it a value that is not blank")

    @classmethod
    def forbidden(cls, name: str, refusal: str) -> Self:
        return cls(fault=f"the operator may not read the Secret {name}. Let its Role get it ({refusal})")

    @classmethod
    def unread(cls, name: str) -> Self:
        return cls(fault=f"the Secret {name} could not be read so far. If this lasts, see the operator's log")


def stored_serving(status: Json) -> RevisionRecord | None:
    try:
        return msgspec.json.decode(status.get(SERVING, ""), type=RevisionRecord)
    except msgspec.DecodeError:
        return None


def timestamp(time: datetime) -> str:
    return time.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
