"""This code declares everything that each release did. `facts.py` says how the two are compared."""

import pytest

from tests.compatibility import declared, facts
from tests.compatibility.codebase import Codebase
from tests.programs import needs_helm


@pytest.fixture(scope="module")
def python_interfaces():
    return declared.python_interfaces(Codebase())


@pytest.mark.parametrize("name", ["exports", "commands", "settings"])
def test_the_python_interfaces_are_kept(release, python_interfaces, name):
    release.assert_kept(name, python_interfaces[name])


def test_the_resources_fields_are_kept(release):
    release.assert_kept("resource-fields", declared.resource_fields(Codebase()))


def test_the_charts_values_are_kept(release):
    release.assert_kept("chart-values", declared.chart_values(Codebase()))


@needs_helm
def test_the_charts_values_have_the_same_effects(release):
    release.assert_kept("chart-objects", declared.chart_objects(Codebase(), release))


@pytest.mark.parametrize(
    ("old", "new", "is_compatible"),
    [
        ({"properties": {"a": {}}}, {"properties": {"a": {}, "b": {}}}, True),
        ({"properties": {"a": {}}}, {"properties": {"b": {}}}, False),
        ({"type": "string"}, {"anyOf": [{"type": "string"}, {"type": "null"}]}, True),
        ({"type": "string"}, {"type": "integer"}, False),
        ({"enum": ["a"]}, {"enum": ["b", "a"]}, True),
        ({"enum": ["a", "b"]}, {"enum": ["a"]}, False),
        ({"minimum": 1, "maximum": 5}, {"minimum": 0}, True),
        ({"minimum": 1}, {"minimum": 2}, False),
        ({"maximum": 5}, {"maximum": 4}, False),
        ({"default": 1}, {"default": 2}, False),
    ],
)
def test_a_schema_may_accept_more_but_not_less(old, new, is_compatible):
    broken = facts.broken(facts.of_schema(old, "field"), facts.of_schema(new, "field"))
    assert (not broken) == is_compatible
