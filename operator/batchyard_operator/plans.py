"""Decides which resources are served, and what the registry says of each. It writes nothing."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from batchyard.errors import SetupError, describe
from batchyard.messages import Revision, ServedModel, Stage
from batchyard.registry import entries, naming
from batchyard.registry.pins import Pin
from batchyard.resources.specs import ModelSpec, PoolSpec
from batchyard_operator import manifests, status
from batchyard_operator.deployments import Deployments
from batchyard_operator.objects import Resource
from batchyard_operator.status import Verdict


@dataclass
class Plan:
    resource: Resource
    spec: ModelSpec | None = None
    """None when it is invalid."""
    obstacle: Verdict | None = None
    """Why the model gets no Deployments."""
    outranked: bool = False
    """An older model has one of its names."""
    pin: Pin = field(default_factory=Pin)

    @property
    def entry(self) -> ServedModel | None:
        name = self.resource.name
        if self.spec is None or self.outranked:
            return None
        return entries.entry(name, self.spec, Pin(error=self.obstacle.message) if self.obstacle else self.pin)

    @property
    def revision(self) -> Revision | None:
        entry = self.entry
        return entry.revision if entry else None


def make(resources: Iterable[Resource], defaults: PoolSpec, deployments: Deployments) -> list[Plan]:
    """A plan for each resource, oldest first, with its source still to be pinned."""
    oldest_first = sorted(resources, key=lambda resource: (resource.created, resource.name))
    plans = [_alone(resource, defaults, deployments) for resource in oldest_first]
    clashes = naming.clashes((plan.resource.name, plan.spec.aliases) for plan in plans if plan.spec)
    return [
        replace(plan, obstacle=status.stalled("NameClash", clash), outranked=True)
        if (clash := clashes.get(plan.resource.name))
        else plan
        for plan in plans
    ]


def _alone(resource: Resource, defaults: PoolSpec, deployments: Deployments) -> Plan:
    try:
        spec = resource.parse(defaults)
    except SetupError as error:
        return Plan(resource, obstacle=status.stalled("InvalidSpec", describe(error)))
    for stage in Stage:
        if deployments.is_foreign(name := manifests.name(resource.name, stage), resource.name):
            message = f"the Deployment {name} is not this model's: delete it, or rename the model"
            return Plan(resource, spec, status.stalled("DeploymentExists", message))
    return Plan(resource, spec)
