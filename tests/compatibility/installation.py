"""Runs a codebase as a cluster would, and collects the facts that only a running stack shows."""

import json
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility import facts
from tests.compatibility.standins import NAMESPACE, client_settings, listening
from tests.servers import eventually, free_port, is_listening, running, running_redis

API_KEY = "key-for-all"
DOWNLOADS = "home/.cache/batchyard"
"""Where the downloads folder is by default, within an installation's folder."""
POOL_WITHOUT_PODS = "every-field"
_STAGES = ("preprocess", "infer", "postprocess")
_WITHOUT_WATCHES = "import kopf, signal; kopf.run = lambda **_: signal.pause()"
"""The operator lists everything as it starts, so it needs no watches here. kopf would also take port 8080."""


@contextmanager
def installed(codebase, release, folder, api, model_host):
    """Yield an `Installation` whose gateway and Redis are running."""
    with ExitStack() as exits:
        yield Installation(codebase, release, folder, api, model_host, exits)


def mount_claim(release, folder):
    """Put the custom model where `pvc://weights/model` finds it, and return the variable that says where."""
    shutil.copytree(release.inputs / "model", folder / "claims/weights/model")
    return {"BATCHYARD_CLAIMS_DIR": folder / "claims"}


class Installation:
    """The real operator, gateway and stages as plain processes, with a real Redis and a stand-in API server.

    Each stage starts with the command and the environment of the Deployment that the operator has applied.
    Only addresses and mounted folders are replaced. Every process logs to the test's own output.
    """

    def __init__(self, codebase, release, folder, api, model_host, exits):
        self.api, self.model_host, self.folder = api, model_host, folder
        self._codebase, self._release, self._exits = codebase, release, exits
        self._monitor_ports, self._processes = {}, []
        for name in ("home", "tmp", "shm"):
            (folder / name).mkdir(exist_ok=True)
        self._surroundings = {
            "HOME": folder / "home",
            "TMPDIR": folder / "tmp",
            "BATCHYARD_HOST": "127.0.0.1",
            "BATCHYARD_REDIS_URL": exits.enter_context(running_redis()),
            **mount_claim(release, folder),
            **client_settings(exits.enter_context(listening(model_host))),
        }
        self._operator_settings = {
            "KUBECONFIG": _write_kubeconfig(folder, exits.enter_context(listening(api))),
            "BATCHYARD_NAMESPACE": NAMESPACE,
            "BATCHYARD_SHM_CLAIM": "batchyard-shm",
            "BATCHYARD_POOL_DEFAULTS": '{"image": "batchyard:test"}',
        }
        port = free_port()
        settings = {"BATCHYARD_API_KEYS": API_KEY}
        self._start("gateway", codebase.command("batchyard", "gateway", "--port", port), settings)
        self.client = exits.enter_context(client_of(port))

    def start_operator(self):
        command = self._codebase.command("batchyard-operator", setup=_WITHOUT_WATCHES)
        self._operator = self._start("operator", command, self._operator_settings)

    def stop_operator(self):
        self._processes.remove(self._operator)
        self._operator.terminate()
        self._operator.wait()

    def start_pods(self):
        """Wait for the operator to apply every pool's Deployments, and start a process for each."""
        owners = [each for each in self._resources().values() if "pool" not in each["spec"]]
        keys = {
            f"deployments/{pool}-{stage}": pool
            for pool in (each["metadata"]["name"] for each in owners)
            for stage in _STAGES
        }
        self._wait(lambda: keys.keys() <= self.api.applied.keys())
        for key, pool in keys.items():
            if pool != POOL_WITHOUT_PODS:
                (container,) = self.api.applied[key]["spec"]["template"]["spec"]["containers"]
                settings = {each["name"]: each["value"] for each in container["env"]}
                settings["BATCHYARD_SHM_DIR"] = self.folder / "shm" / pool
                self._start(key, self._codebase.command(*container["command"]), settings)

    def wait_until_settled(self):
        """Wait until this operator has written a status, and no resource that has pods is Reconciling."""

        def is_settled(resource):
            status = resource.get("status", {})
            return status.get("observedGeneration") == resource["metadata"]["generation"] and any(
                each["status"] == "True" and each["type"] != "Reconciling" for each in status["conditions"]
            )

        self._wait(lambda: self.api.status_writes and all(map(is_settled, self._with_pods().values())))

    def uninstall(self):
        self._run("batchyard-operator", "uninstall", settings=self._operator_settings)

    def statuses(self):
        found = {}
        for key, resource in self._with_pods().items():
            found |= facts.flatten(resource["status"], key, ignore=("lastTransitionTime", "message"))
        return found

    def pool_objects(self):
        """Return what the fields of a pool's spec change in its Deployments, next to a plain pool's."""

        def of_pool(pool):
            found = {}
            for stage in _STAGES:
                manifest = self.api.applied[f"deployments/{pool}-{stage}"]
                digest = manifest["spec"]["template"]["metadata"]["labels"]["batchyard.dev/template"]
                flat = facts.flatten(manifest, stage, ignore=("uid",))
                found |= {path: value for path, value in flat.items() if value != digest}
            return found

        full = of_pool(POOL_WITHOUT_PODS)
        selectors = {path: value for path, value in full.items() if ".spec.selector." in path}
        return selectors | facts.differences(full, of_pool("shared"))

    def routes(self):
        """Return each documented route, with its parameters and the fields of its bodies."""
        document, found = self.client.get("/openapi.json").json(), {}
        for path, operations in document["paths"].items():
            for method, operation in operations.items():
                route = f"{method.upper()} {path}"
                found[route] = True
                for each in operation.get("parameters", []):
                    found[f"{route} {each['in']} {each['name']}"] = True
                bodies = {"takes": operation.get("requestBody", {}), "gives": operation["responses"]["200"]}
                for verb, body in bodies.items():
                    for media_type, content in body.get("content", {}).items():
                        name = f"{route} {verb} {media_type}"
                        found |= {name: True} | facts.of_schema(content.get("schema", {}), name, document)
        return found

    def tool_outputs(self):
        """Return what the tools print for programs."""
        settings = {"BATCHYARD_URL": self.client.base_url, "BATCHYARD_API_KEY": API_KEY}
        printed = self._run("batchyard", "predict", "from-hub", "1 2", "--json", settings=settings)
        return facts.flatten(json.loads(printed), "predict --json")

    def metrics(self):
        """Return the type and the labels of every metric, by the kind of process that serves it."""
        found = {}
        for name, port in self._monitor_ports.items():
            role = name.rpartition("-")[2]
            text = self.client.get(f"http://127.0.0.1:{port}/metrics").text
            for family in text_string_to_metric_families(text):
                for sample in family.samples:
                    if sample.name.startswith("batchyard_") and not sample.name.endswith("_created"):
                        found[f"{role} {sample.name}"] = f"{family.type} of {sorted(sample.labels)}"
        return found

    def _resources(self):
        objects = self.api.snapshot().items()
        return {key: each for key, each in objects if each["apiVersion"].startswith("batchyard.dev/")}

    def _with_pods(self):
        return {key: each for key, each in self._resources().items() if POOL_WITHOUT_PODS not in key}

    def _start(self, name, command, settings):
        self._monitor_ports[name] = free_port()
        settings = settings | self._surroundings | {"BATCHYARD_MONITOR_PORT": self._monitor_ports[name]}
        process = self._exits.enter_context(running(command, env=self._codebase.environment(settings)))
        self._processes.append(process)
        return process

    def _run(self, *command, settings):
        env = self._codebase.environment(settings | self._surroundings)
        return subprocess.check_output(self._codebase.command(*command), env=env, stdin=subprocess.DEVNULL)

    def _wait(self, condition):
        def check():
            assert [each.args for each in self._processes if each.poll() is not None] == []
            return is_listening(self.client.base_url.port) and condition()

        eventually(check)


def client_of(port):
    headers = {"Authorization": f"Bearer {API_KEY}"}
    # The client gives up before any model does, so a broken stack fails at its first request.
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=100, trust_env=False)


def answers(client, requests):
    """Send the requests of `requests.yaml` in order, and return the facts of their responses."""
    found = {}
    for name, request in requests.items():
        method, url = request["to"].split()
        options = {key: request[key] for key in ("json", "content", "files", "headers") if key in request}
        response = client.request(method, url, **options)
        media_type = response.headers.get("content-type", "").partition(";")[0]
        found |= {f"{name}: status": response.status_code, f"{name}: type": media_type}
        for header in ("x-request-id", "server-timing", "batchyard-truncated"):
            found |= {f"{name}: header {header}": True} if header in response.headers else {}
        ignore = ["error", *request.get("ignore", ())]
        if media_type == "text/event-stream":
            found[f"{name}: body"] = response.text
        elif media_type == "application/json" and "body" not in ignore:
            found |= facts.flatten(response.json(), f"{name}: body", ignore)
    return found


def _write_kubeconfig(folder, url):
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": {"server": url}}],
        "users": [{"name": "test", "user": {"token": "test"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    return folder / "kubeconfig"
