"""Stands in for a Service, by passing each connection to its address or node port on to a ready pod."""

import asyncio
import random
from contextlib import suppress
from functools import partial


async def open_service(service, pods, node_address):
    """Open the Service's ports, and return the listeners. `pods` is read again for each connection."""
    spec, listeners = service["spec"], []
    for port in spec["ports"]:
        places = [(spec["clusterIP"], port["port"]), (node_address, port.get("nodePort"))]
        relay = partial(_relay, service, port["targetPort"], pods)
        listeners += [await asyncio.start_server(relay, *each) for each in places if each[1]]
    return listeners


def _selects(service, pod):
    ours, its = service["metadata"], pod.body["metadata"]
    selector = service["spec"]["selector"]
    return ours["namespace"] == its["namespace"] and selector.items() <= its.get("labels", {}).items()


async def _relay(service, port, pods, reader, writer):
    ready = [each for each in pods if each.takes_connections and _selects(service, each)]
    with suppress(OSError):
        if ready:
            pod = random.choice(ready)
            pod_reader, pod_writer = await asyncio.open_connection(pod.address, pod.port(port))
            await asyncio.gather(_copy(reader, pod_writer), _copy(pod_reader, writer))
    writer.close()


async def _copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
    writer.close()
