"""Parses the JSON of Kubernetes objects into small records that hold only what the operator uses."""

import base64
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import Enum
from typing import NamedTuple, Self

import msgspec

from batchyard.messages import Stage
from batchyard.registry.candidates import RevisionRecord
from batchyard.registry.keys import KeyNames, name_entries
from batchyard.registry.revisions import config_map_source
from batchyard.resources import specs
from batchyard.resources.volumes import CLAIMS_DIR
from batchyard_operator.kube import managed_fields

Json = managed_fields.Json
ResourceKey = tuple[str, str]
"""A resource's kind and name."""

SERVING = "serving"
"""The field of a model's status that records its serving revision."""
TEMPLATE_VARIABLE = "BATCHYARD_TEMPLATE"
"""The environment variable that holds the hash of a pod's template."""
GPU = "nvidia.com/gpu"

POOL_LABEL = "batchyard.dev/pool"
TEMPLATE_LABEL = "batchyard.dev/template"
COMPONENT_LABEL = "app.kubernetes.io/component"
MANAGED_LABEL = "app.kubernetes.io/managed-by"
POOL_POD_SELECTOR = f"{MANAGED_LABEL}={managed_fields.MANAGER}"

_REFUSAL_PREFIX = re.compile(r'^pods "[^"]*" is forbidden: ')
"""The start of a refusal. It is removed, because it names a different pod at each attempt."""


class Kind(Enum):
    """A kind of object that the operator reads or writes."""

    MODEL = specs.API_VERSION, specs.KIND, specs.PLURAL
    POOL = specs.API_VERSION, specs.POOL_KIND, specs.POOL_PLURAL
    DEPLOYMENT = "apps/v1", "Deployment", "deployments"
    PVC = "v1", "PersistentVolumeClaim", "persistentvolumeclaims"
    CONFIG_MAP = "v1", "ConfigMap", "configmaps"
    POD = "v1", "Pod", "pods"
    PDB = "policy/v1", "PodDisruptionBudget", "poddisruptionbudgets"
    SECRET = "v1", "Secret", "secrets"
    EVENT = "v1", "Event", "events"
    LEASE = "coordination.k8s.io/v1", "Lease", "leases"

    def __init__(self, api_version: str, title: str, plural: str) -> None:
        self.api_version, self.title, self.plural = api_version, title, plural

    @classmethod
    def of_manifest(cls, body: Json) -> "Kind":
        return next(kind for kind in cls if kind.title == body["kind"])


WATCHED = tuple(kind for kind in Kind if kind not in (Kind.SECRET, Kind.EVENT, Kind.LEASE))


class ObjectMeta(NamedTuple):
    """The part of an object's metadata that changes whenever the operator needs to read it again."""

    uid: str
    version: int | str
    """The resourceVersion, or the generation for kinds whose status writes are to be ignored."""
    deleting: bool

    @classmethod
    def from_json(cls, kind: Kind, metadata: Json) -> Self:
        has_generations = kind in (Kind.MODEL, Kind.POOL, Kind.PDB)
        version = metadata.get("generation", 0) if has_generations else metadata["resourceVersion"]
        return cls(metadata["uid"], version, "deletionTimestamp" in metadata)


def deployment_name(pool: str, stage: Stage) -> str:
    return f"{pool}-{stage}"


def selector(pool: str, stage: Stage) -> dict[str, str]:
    return {POOL_LABEL: pool, COMPONENT_LABEL: stage.value}


def owner_of(metadata: Json) -> ResourceKey | None:
    """Return the key of the InferenceModel or ModelPool that controls an object, if one does."""
    for each in metadata.get("ownerReferences", []):
        if each.get("controller") and each["apiVersion"] == specs.API_VERSION:
            return each["kind"], each["name"]
    return None


def template_hash_of(pod_spec: Json) -> str:
    """Return the template hash in a pod's spec, which that pod's processes put in their reports."""
    variables = (each for container in pod_spec["containers"] for each in container.get("env", []))
    return next((each.get("value", "") for each in variables if each["name"] == TEMPLATE_VARIABLE), "")


@dataclass
class CustomResource:
    """An `InferenceModel` or a `ModelPool` as it is stored. Its spec has not been validated."""

    kind: Kind
    name: str
    meta: ObjectMeta
    created: str
    spec: Json
    status: Json
    """The status as it was last read or written."""

    @classmethod
    def from_json(cls, kind: Kind, body: Json) -> Self:
        metadata = body["metadata"]
        return cls(
            kind=kind,
            name=metadata["name"],
            meta=ObjectMeta.from_json(kind, metadata),
            created=metadata["creationTimestamp"],
            spec=body.get("spec", {}),
            status=body.get("status", {}),
        )

    @property
    def generation(self) -> int:
        return int(self.meta.version)

    @property
    def key(self) -> ResourceKey:
        """The kind and name. The uid is left out, so a resource that is recreated at once keeps its pods."""
        return self.kind.title, self.name

    @property
    def reference(self) -> Json:
        kind = self.kind
        return {"apiVersion": kind.api_version, "kind": kind.title, "name": self.name, "uid": self.meta.uid}


@dataclass(frozen=True)
class Deployment:
    """A Deployment. Two readings are equal if no one edited it in between, whatever its pods have done."""

    name: str
    meta: ObjectMeta = field(compare=False)
    spec_version: tuple[str, int, bool]
    """The uid, the generation, and whether it is being deleted."""
    labels: dict[str, str]
    replicas: int
    max_unavailable: int
    owner: ResourceKey | None
    template_hash: str
    """The hash of its latest pod template."""
    source_pvcs: frozenset[str]
    """The PVCs that its pods mount as sources."""
    replica_failure: str | None = field(compare=False)
    """Why the API server refuses to create its pods, or None."""
    operator_owns_replicas: bool = field(compare=False)
    adopted_fields: list[Json] | None = field(compare=False)
    """The `managedFields` to write so that an apply undoes manual edits, or None if there are no edits."""

    @classmethod
    def from_json(cls, body: Json) -> Self:
        metadata, spec = body["metadata"], body["spec"]
        meta, pod = ObjectMeta.from_json(Kind.DEPLOYMENT, metadata), spec["template"]["spec"]
        unavailable = spec.get("strategy", {}).get("rollingUpdate", {}).get("maxUnavailable")
        return cls(
            name=metadata["name"],
            meta=meta,
            spec_version=(meta.uid, metadata["generation"], meta.deleting),
            labels=metadata.get("labels", {}),
            replicas=spec["replicas"],
            max_unavailable=unavailable if isinstance(unavailable, int) else 0,
            owner=owner_of(metadata),
            template_hash=template_hash_of(pod),
            source_pvcs=_source_pvcs_of(pod),
            replica_failure=_replica_failure_of(body),
            operator_owns_replicas=managed_fields.operator_owns_replicas(metadata.get("managedFields", [])),
            adopted_fields=managed_fields.adopt_manual_edits(metadata.get("managedFields", [])),
        )


def _source_pvcs_of(pod_spec: Json) -> frozenset[str]:
    mounts = (each for container in pod_spec["containers"] for each in container.get("volumeMounts", []))
    folders = (each["mountPath"].rpartition("/") for each in mounts)
    return frozenset(name for parent, _, name in folders if parent == CLAIMS_DIR)


def _replica_failure_of(deployment: Json) -> str | None:
    status = deployment.get("status", {})
    if status.get("observedGeneration") == deployment["metadata"]["generation"]:
        for each in status.get("conditions", []):
            if each["type"] == "ReplicaFailure":
                return _REFUSAL_PREFIX.sub("", each.get("message", "")).rstrip(".")
    return None


@dataclass(frozen=True)
class DisruptionBudget:
    name: str
    meta: ObjectMeta
    owner: ResourceKey | None
    selector: Json | None

    @classmethod
    def from_json(cls, body: Json) -> Self:
        metadata = body["metadata"]
        meta = ObjectMeta.from_json(Kind.PDB, metadata)
        return cls(metadata["name"], meta, owner_of(metadata), body.get("spec", {}).get("selector"))

    def selects(self, labels: dict[str, str]) -> bool:
        def matches(term: Json) -> bool:
            is_there = (
                labels.get(term["key"]) in term["values"] if term.get("values") else term["key"] in labels
            )
            return is_there == (term["operator"] in ("In", "Exists"))

        return (
            self.selector is not None
            and self.selector.get("matchLabels", {}).items() <= labels.items()
            and all(map(matches, self.selector.get("matchExpressions", [])))
        )


@dataclass(frozen=True)
class PersistentVolumeClaim:
    meta: ObjectMeta
    is_bound: bool
    is_single_node: bool

    @classmethod
    def from_json(cls, body: Json) -> Self:
        modes = body.get("spec", {}).get("accessModes", [])
        return cls(
            ObjectMeta.from_json(Kind.PVC, body["metadata"]),
            body.get("status", {}).get("phase") == "Bound",
            not any(mode.endswith("Many") for mode in modes),
        )


@dataclass(frozen=True)
class ConfigMap:
    meta: ObjectMeta
    source: str
    """The resolved source, which holds a hash of the files."""
    files: dict[str, bytes]

    @classmethod
    def from_json(cls, body: Json) -> Self:
        files = {name: text.encode() for name, text in body.get("data", {}).items()}
        files |= {name: base64.b64decode(text) for name, text in body.get("binaryData", {}).items()}
        metadata = body["metadata"]
        return cls(
            ObjectMeta.from_json(Kind.CONFIG_MAP, metadata), config_map_source(metadata["name"], files), files
        )


@dataclass(frozen=True)
class SecretKeys:
    """What the operator keeps of a Secret: digests and names of keys, or an error that says what to do."""

    digests: KeyNames = field(default_factory=dict, repr=False)
    error: str | None = None

    @classmethod
    def from_json(cls, name: str, body: Json | None) -> Self:
        if body is None:
            remedy = f"kubectl create secret generic {name} --from-literal=key=YOUR_KEY"
            return cls(error=f"there is no Secret {name} in this namespace. Run: {remedy}")
        if "deletionTimestamp" in body["metadata"]:
            return cls(error=f"the Secret {name} is being deleted. Create it again, or name another")
        entries = {entry: base64.b64decode(value) for entry, value in (body.get("data") or {}).items()}
        if found := name_entries(entries, "secret"):
            return cls(found)
        return cls(error=f"the Secret {name} holds no key. Give it a value that is not blank")

    @classmethod
    def forbidden(cls, name: str, refusal: str) -> Self:
        return cls(error=f"the operator may not read the Secret {name}. Let its Role get it ({refusal})")

    @classmethod
    def unread(cls, name: str) -> Self:
        return cls(error=f"the Secret {name} could not be read so far. If this lasts, see the operator's log")


def stored_serving(status: Json) -> RevisionRecord | None:
    """Read `status.serving`, or return None if it is absent or malformed."""
    try:
        return msgspec.json.decode(status.get(SERVING, ""), type=RevisionRecord)
    except msgspec.DecodeError:
        return None


def timestamp(time: datetime) -> str:
    return time.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
