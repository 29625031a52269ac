"""What the operator knows about the cluster's objects, read from their JSON."""

import base64
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple, Self

from batchyard.messages import Stage
from batchyard.registry.keys import digests
from batchyard.registry.revisions import pin_config_map
from batchyard.resources import specs

Json = dict[str, Any]

CLAIMS_DIR = "/claims"
TEMPLATE_VARIABLE = "BATCHYARD_TEMPLATE"
MONITOR_VARIABLE = "BATCHYARD_MONITOR_PORT"


class Kind(Enum):
    MODEL = specs.API_VERSION, specs.KIND, specs.PLURAL
    POOL = specs.API_VERSION, specs.POOL_KIND, specs.POOL_PLURAL
    DEPLOYMENT = "apps/v1", "Deployment", "deployments"
    CLAIM = "v1", "PersistentVolumeClaim", "persistentvolumeclaims"
    CONFIG_MAP = "v1", "ConfigMap", "configmaps"
    SECRET = "v1", "Secret", "secrets"

    def __init__(self, api_version: str, title: str, plural: str) -> None:
        self.api_version, self.title, self.plural = api_version, title, plural


WATCHED = tuple(kind for kind in Kind if kind is not Kind.SECRET)


class Stamp(NamedTuple):
    """Changes whenever an object does in a way that matters here, and not with a resource's status."""

    uid: str
    version: int | str
    deleting: bool

    @classmethod
    def of(cls, kind: Kind, metadata: Json) -> Self:
        has_generations = kind not in (Kind.CONFIG_MAP, Kind.CLAIM)
        version = metadata.get("generation", 0) if has_generations else metadata["resourceVersion"]
        return cls(metadata["uid"], version, "deletionTimestamp" in metadata)


def deployment_name(pool: str, stage: Stage) -> str:
    return f"{pool}-{stage}"


@dataclass
class Resource:
    """An `InferenceModel` or a `ModelPool` as it is stored. Its spec has not been checked."""

    kind: Kind
    name: str
    stamp: Stamp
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
            stamp=Stamp.of(kind, metadata),
            created=metadata["creationTimestamp"],
            spec=body.get("spec", {}),
            status=body.get("status", {}),
        )

    @property
    def generation(self) -> int:
        return int(self.stamp.version)

    @property
    def key(self) -> tuple[str, str]:
        """By name, not by uid: a resource that is deleted and at once made again inherits the old pods."""
        return self.kind.title, self.name


@dataclass(frozen=True)
class Deployment:
    name: str
    stamp: Stamp
    replicas: int
    owner: tuple[str, str] | None
    """The key of the resource that controls it, if one does."""
    template: str
    """What the pods of its latest rollout put in their reports."""
    claims: frozenset[str]
    """Those that its pods mount as sources."""

    @classmethod
    def of(cls, body: Json) -> Self:
        metadata = body["metadata"]
        owners = (
            (owner["kind"], owner["name"])
            for owner in metadata.get("ownerReferences", [])
            if owner.get("controller") and owner["apiVersion"] == specs.API_VERSION
        )
        containers = body["spec"]["template"]["spec"]["containers"]
        env = {each["name"]: each.get("value", "") for one in containers for each in one.get("env", [])}
        paths = [each["mountPath"] for one in containers for each in one.get("volumeMounts", [])]
        folders = (path.rpartition("/") for path in paths)
        return cls(
            name=metadata["name"],
            stamp=Stamp.of(Kind.DEPLOYMENT, metadata),
            replicas=body["spec"]["replicas"],
            owner=next(owners, None),
            template=env.get(TEMPLATE_VARIABLE, ""),
            claims=frozenset(name for parent, _, name in folders if parent == CLAIMS_DIR),
        )


@dataclass(frozen=True)
class Claim:
    stamp: Stamp
    is_bound: bool

    @classmethod
    def of(cls, body: Json) -> Self:
        return cls(Stamp.of(Kind.CLAIM, body["metadata"]), body.get("status", {}).get("phase") == "Bound")


@dataclass(frozen=True)
class ConfigMap:
    stamp: Stamp
    source: str
    """The one that stands for just these files."""
    files: dict[str, bytes]

    @classmethod
    def of(cls, body: Json) -> Self:
        files = {name: text.encode() for name, text in body.get("data", {}).items()}
        files |= {name: base64.b64decode(text) for name, text in body.get("binaryData", {}).items()}
        metadata = body["metadata"]
        return cls(Stamp.of(Kind.CONFIG_MAP, metadata), pin_config_map(metadata["name"], files), files)


@dataclass(frozen=True)
class Keys:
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
