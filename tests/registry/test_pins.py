import threading

from batchyard.errors import LoadError
from batchyard.registry.pins import Pin, Pins
from batchyard.resources.specs import parse_model
from tests.servers import eventually


def get(pins, now=0, **spec):
    return pins.get("model", parse_model("model", {"source": "hf://org/model"} | spec), now)


def at_once(work):
    work()


def test_other_sources_are_their_own_pin():
    assert get(Pins(resolve=None), source="pvc://models/a") == Pin("pvc://models/a")


def test_a_slow_hub_does_not_block():
    answered = threading.Event()
    pins = Pins(lambda source: answered.wait(60) and f"{source}@1")
    assert get(pins) == Pin()
    answered.set()
    assert eventually(lambda: get(pins).source) == "hf://org/model@1"


def test_failures_back_off_up_to_five_minutes():
    tries = []

    def resolve(source):
        tries.append(now)
        raise LoadError("not found")

    pins = Pins(resolve, at_once)
    for now in range(1000):
        assert get(pins, now) == Pin(error="not found")
    assert tries == [0, 5, 15, 35, 75, 155, 315, 615, 915]


def test_a_source_is_resolved_again_only_when_it_or_the_revision_changes():
    commits = iter("123")
    pins = Pins(lambda source: f"{source}@{next(commits)}", at_once)
    assert get(pins) == get(pins, 1000, aliases=["a"]) == Pin("hf://org/model@1")
    assert get(pins, revision="2") == Pin("hf://org/model@2")
    assert get(pins, revision="2", source="hf://org/other") == Pin("hf://org/other@3")
