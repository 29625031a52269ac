"""Run this under `labcluster start`, as `python -m tests.e2e.plain FOLDER SHARED_MEMORY ADDRESS`.

The scheduler needs Node objects to bind pods to. The two made here are records and no more: what tells them
apart is a folder of SHARED_MEMORY each. Pods' files are in FOLDER/NAMESPACE/NAME. Node ports are at ADDRESS.
"""

import asyncio
import ipaddress
import sys
from pathlib import Path

from tests.e2e.plain.api import Api, path
from tests.e2e.plain.pods import Pod, now
from tests.e2e.plain.services import open_service

NODES = ("node1", "node2")
CAPACITY = {"cpu": "8", "memory": "32Gi", "pods": "110"}


async def keep_node_ready(api, name):
    metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
    await api.call("POST", path("nodes"), {"metadata": metadata, "status": {"capacity": CAPACITY}})
    while True:
        ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": now()}
        await api.call("PATCH", path("nodes", f"{name}/status"), {"status": {"conditions": [ready]}})
        await asyncio.sleep(10)


async def follow_pods(api, group, pods, folder, shared_memory):
    addresses = map(str, ipaddress.ip_network("10.244.0.0/16").hosts())
    async for body, gone in api.watch("pods"):
        metadata, node = body["metadata"], body["spec"].get("nodeName")
        if node and metadata["uid"] not in pods:
            root = folder / metadata["namespace"] / metadata["name"]
            pods[metadata["uid"]] = Pod(api, body, root, next(addresses), shared_memory / node)
            group.create_task(pods[metadata["uid"]].live())
        if node:
            pods[metadata["uid"]].notice(body, gone)


async def follow_services(api, pods, address):
    listeners = {}
    async for body, gone in api.watch("services"):
        uid = body["metadata"]["uid"]
        for each in listeners.pop(uid, []):
            each.close()
        if "selector" in body["spec"] and not gone:
            listeners[uid] = await open_service(body, pods.values(), address)


async def main(folder, shared_memory, address):
    api, pods = Api(), {}
    async with asyncio.TaskGroup() as group:
        for name in NODES:
            group.create_task(keep_node_ready(api, name))
        group.create_task(follow_pods(api, group, pods, Path(folder), Path(shared_memory)))
        group.create_task(follow_services(api, pods, address))


asyncio.run(main(*sys.argv[1:]))
