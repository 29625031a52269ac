"""Documents for the supervisor's decisions, and a pool's part in a rollout."""

from pathlib import Path

import yaml

from batchyard.local.documents import from_yaml
from batchyard.local.planner import LocalPlan, make_plan
from batchyard.messages import ModelState, ProcessReport, SourceResolution, Stage
from tests.stacks import resource


def model(name, **spec):
    return resource(name, **{"source": "hf://org/model"} | spec)


def config_map(name, **sections):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, **sections}


def secret(name, **sections):
    return config_map(name, **sections) | {"kind": "Secret"}


def plan(*documents, before=None):
    resources = from_yaml(yaml.safe_dump_all(documents).encode(), Path(), None)
    return make_plan([("a.yaml", each) for each in resources], before or LocalPlan())


def reports_on(entries, *, loaded=True, error=None):
    """What the pools would say, had they checked each draft and tried each revision that they were given."""

    def reports(pool):
        checked = {each.draft.id: SourceResolution(each.draft.source) for each in entries if each.draft}
        serving = ModelState("loaded", loads=1) if loaded else ModelState("loading")
        states = {each.revision.id: serving for each in entries if each.revision}
        coming = ModelState("failed", error) if error else serving
        states |= {each.successor.id: coming for each in entries if each.successor}
        return [ProcessReport(stage, "", states, checked=checked) for stage in Stage]

    return reports


def settle(fleet, **outcome):
    for _ in ("check", "load"):
        fleet.observe(reports_on(fleet.entries, **outcome))


def never_asked(pool):
    raise AssertionError(f"the pool {pool} was surveyed")
