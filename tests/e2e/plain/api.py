"""A small client for the API server, with the administrator's rights from the kubeconfig."""

import base64
import json
import os
import ssl
from pathlib import Path

import httpx
import yaml


def path(kind, name="", namespace=None):
    return "/api/v1" + (f"/namespaces/{namespace}" if namespace else "") + f"/{kind}/{name}".rstrip("/")


def path_of(pod):
    return path("pods", pod["metadata"]["name"], pod["metadata"]["namespace"])


class Api:
    def __init__(self):
        self._config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
        cluster, user = self._config["clusters"][0]["cluster"], self._config["users"][0]["user"]
        authority = base64.b64decode(cluster["certificate-authority-data"]).decode()
        self._client = httpx.AsyncClient(
            base_url=cluster["server"],
            verify=ssl.create_default_context(cadata=authority),
            headers={"Authorization": f"Bearer {user['token']}"},
            timeout=None,
            trust_env=False,
        )

    async def call(self, method, path, body=None):
        """Return None if the object is gone, or if another object now has its name."""
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {"Content-Type": f"application/{kind}"}
        response = await self._client.request(method, path, json=body, headers=headers)
        return None if response.status_code in (404, 409) else response.raise_for_status().json()

    async def watch(self, kind):
        """Yield each object and then each change, along with whether the object is gone."""
        async with self._client.stream(
            "GET", path(kind), params={"watch": 1, "resourceVersion": 0}
        ) as response:
            async for line in response.raise_for_status().aiter_lines():
                event = json.loads(line)
                assert event["type"] != "ERROR", event
                yield event["object"], event["type"] == "DELETED"
        raise ConnectionError(f"the watch of {kind} has ended")

    async def kubeconfig(self, namespace, account):
        """Return a kubeconfig that has only the rights of this service account."""
        issued = await self.call("POST", path("serviceaccounts", f"{account}/token", namespace), {"spec": {}})
        user = self._config["users"][0] | {"user": {"token": issued["status"]["token"]}}
        return json.dumps(self._config | {"users": [user]})
