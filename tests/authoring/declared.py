"""Declares the models in code/ as resources, and reads their streams."""

import json
from contextlib import contextmanager
from pathlib import Path

from tests.stacks import resource

CODE = Path(__file__).parent / "code"


def custom(name, model, processor=None, **spec):
    classes = {"model": model, "processor": processor}
    return resource(name, **{"source": f"file://{CODE}", "pool": "shared", "custom": classes} | spec)


def counter(name="count", **spec):
    return custom(name, "streams:Count", "streams:Orders", **spec)


def events(response):
    """Yield each event's name and data. An event with no name is a chunk."""
    name, data = "chunk", None
    for line in response.iter_lines():
        field, _, value = line.partition(": ")
        if not line:
            yield name, data
            name, data = "chunk", None
        elif field == "event":
            name = value
        else:
            assert (field, data) == ("data", None)
            data = json.loads(value)


@contextmanager
def streaming(client, inputs, model="count", **more):
    with client.stream(
        "POST", f"/models/{model}", json={"inputs": inputs, "stream": True}, **more
    ) as response:
        assert response.status_code == 200, response.read()
        assert response.headers["content-type"].startswith("text/event-stream")
        yield events(response)


def told(events):
    """Return the chunks' texts, and the last event."""
    *chunks, last = events
    assert all(name == "chunk" for name, _ in chunks)
    return "".join(data["text_output"] for _, data in chunks), last


def counted(name, count):
    return "".join(f"{name}{number} " for number in range(count))
