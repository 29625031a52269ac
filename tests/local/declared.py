"""Builds documents and plans for the tests of `batchyard serve`, and fakes the reports of its pools."""

from pathlib import Path

import yaml

from batchyard.local.documents import from_yaml
from batchyard.local.planner import LocalPlan, make_plan
from batchyard.messages import ModelState, ProcessReport, RolloutEvidence, SourceResolution, Stage
from tests.stacks import resource


def model(name, **spec):
    return resource(name, **{"source": "hf://org/model"} | spec)


def config_map(name, **sections):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, **sections}


def secret(name, **sections):
    return config_map(name, **sections) | {"kind": "Secret"}


def plan(*documents, previous=None):
    resources = from_yaml(yaml.safe_dump_all(documents).encode(), Path(), None)
    return make_plan([("a.yaml", each) for each in resources], previous or LocalPlan())


def reports_on(entries, *, loaded=True, error=None):
    """Fake the reports of pools that have checked every draft and tried to load every revision."""

    def reports(pool):
        checked = {each.draft.id: SourceResolution(each.draft.source) for each in entries if each.draft}
        serving = ModelState("loaded", loads=1) if loaded else ModelState("loading")
        states = {each.revision.id: serving for each in entries if each.revision}
        coming = ModelState("failed", error) if error else serving
        states |= {each.successor.id: coming for each in entries if each.successor}
        return [ProcessReport(stage, "", states, checked=checked) for stage in Stage]

    return reports


def settle(controller, **outcome):
    for _ in ("check", "load"):
        candidates = [each.candidate.id for each in controller.entries if each.candidate]
        passed = dict.fromkeys(candidates, RolloutEvidence(has_run_examples=True))
        controller.observe(reports_on(controller.entries, **outcome), passed)


def never_asked(pool):
    raise AssertionError(f"the pool {pool} was asked for its reports")
