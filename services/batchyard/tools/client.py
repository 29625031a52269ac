"""Calls a server's HTTP API, and turns each kind of failure into an error that tells the user what to do.

The client uses aiohttp because httpx2 spends more time on a request than the whole server does, so `bench`
would measure itself.
"""

import asyncio
import contextlib
import io
import os
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from batchyard.errors import (
    BatchyardError,
    DeadlineExceeded,
    LoadError,
    Overloaded,
    SetupError,
    Unauthorized,
    UnknownModel,
)
from batchyard.messages import DeclaredTensor
from batchyard.telemetry.overview import Overview
from batchyard.tools.columns import ModelInputs
from batchyard.tools.inputs import InputReader, RequestContent

T = TypeVar("T")

CONNECT_TIMEOUT_SECONDS = 5
GET_TIMEOUT_SECONDS = 10
"""The timeout of a GET. A prediction has none here, because the server enforces its own deadline."""
MAX_EVENT_BYTES = 2**27
UNREADABLE_INPUT = "unreadable_input"
"""The error code of an input that could not be read, and so was never sent."""

_JSON, _MEDIA = "application/json", "application/octet-stream"


class ServerUnreachable(BatchyardError):
    """No working Batchyard server answers at the address."""


class RequestFailed(BatchyardError):
    """One request failed, but others may still succeed."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


class ConnectionDropped(RequestFailed):
    """The connection closed before the whole answer had arrived."""

    def __init__(self) -> None:
        super().__init__("the connection was lost before the answer had come", "connection_lost")


class ModelSummary(msgspec.Struct):
    """The fields of `GET /models/NAME` that the tools use."""

    name: str
    pool: str
    engine: str | None
    optimizing: bool
    task: str | None = None
    revision: str | None = None
    memory_bytes: int | None = None


class _TensorMetadata(msgspec.Struct):
    name: str
    datatype: str
    shape: tuple[int, ...]


class _ModelMetadata(msgspec.Struct):
    inputs: list[_TensorMetadata]


class _ModelSummaries(msgspec.Struct):
    models: list[ModelSummary]


class _ErrorBody(msgspec.Struct):
    error: str
    code: str


@dataclass(frozen=True)
class ApiAnswer:
    """A model's answer, or one chunk of it, as unparsed JSON with the response's headers."""

    json: msgspec.Raw
    headers: Mapping[str, str]


class ApiClient:
    """An async context manager with a pool of connections to one server.

    Any number of tasks on one event loop may share it. It follows no redirect, and leaves retries to its
    caller. It reports every failure as a BatchyardError whose message quotes no key or password.
    """

    def __init__(self, url: str, key: str | None, priority: str | None = None) -> None:
        self.url, self._key, self.priority = _checked_url(url), (key or "").strip(), priority
        if not self._key.isprintable():
            raise SetupError("the key holds a line break or another control character: give one key")

    async def __aenter__(self) -> Self:
        headers = {"Authorization": self._key and f"Bearer {self._key}", "Batchyard-Priority": self.priority}
        self._session = aiohttp.ClientSession(
            headers={name: value for name, value in headers.items() if value},
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=_proxy(URL(self.url)),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def overview(self) -> Overview:
        return await self._get("/status", Overview)

    async def model_names(self) -> list[str]:
        return [model.name for model in (await self._get("/models", _ModelSummaries)).models]

    async def model(self, name: str) -> ModelSummary:
        """Look up a model by its name or an alias."""
        return await self._get(f"/models/{quote(os.fsencode(name), safe='')}", ModelSummary)

    async def fit_inputs(self, name: str, inputs: InputReader, seconds: float) -> ModelSummary:
        """Look up a model, and tell the reader what the model takes if that may decide how a file is read."""
        if not inputs.has_rows:
            return await self.model(name)
        model, tensors = await self.describe(name, seconds)
        # Only a custom model is loaded and yet has no engine.
        is_custom = model.task is None or (model.memory_bytes is not None and model.engine is None)
        inputs.model = ModelInputs(model.task, tensors, is_custom)
        return model

    async def describe(self, name: str, seconds: float) -> tuple[ModelSummary, list[DeclaredTensor]]:
        """Return a model and its inputs. Wait up to `seconds` for a custom model or a file to be loaded."""
        path = f"/v2/models/{quote((await self.model(name)).name, safe='')}"
        try:
            async with asyncio.timeout(seconds):
                declared = (await self._get_when_loaded(path)).inputs
        except TimeoutError:
            raise BatchyardError(f"{name} has not loaded in {seconds:g} s: see `batchyard status`") from None
        tensors = [DeclaredTensor(each.name, each.datatype, each.shape[1:]) for each in declared]
        return await self.model(name), tensors

    async def predict(self, model: str, request: RequestContent) -> ApiAnswer:
        async with self._post(model, request, stream=False) as response:
            return ApiAnswer(self._decode(await response.read(), msgspec.Raw), response.headers)

    async def stream(self, model: str, request: RequestContent) -> AsyncGenerator[ApiAnswer, None]:
        """Yield the answer's chunks. Only a JSON body can ask for a stream, so a file gets one chunk."""
        async with self._post(model, request, stream=True) as response:
            if response.content_type != "text/event-stream":
                yield ApiAnswer(self._decode(await response.read(), msgspec.Raw), response.headers)
                return
            event = b""
            while line := await response.content.readline(max_line_length=MAX_EVENT_BYTES):
                name, _, value = line.strip().partition(b": ")
                if name == b"event" and (event := value) == b"end":
                    return
                if name == b"data" and event == b"error":
                    error_body = self._decode(value, _ErrorBody)
                    raise RequestFailed(error_body.error, error_body.code)
                if name == b"data":
                    yield ApiAnswer(self._decode(value, msgspec.Raw), response.headers)
            raise ConnectionDropped

    async def _get_when_loaded(self, path: str) -> _ModelMetadata:
        while True:
            try:
                async with self._request("GET", path) as response:
                    return self._decode(await response.read(), _ModelMetadata)
            except Overloaded as error:
                await asyncio.sleep(error.retry_after)
            except RequestFailed as error:
                if error.code != DeadlineExceeded.code:  # A model goes on loading after a deadline.
                    raise

    async def _get(self, path: str, json_type: type[T]) -> T:
        try:
            async with self._request(
                "GET", path, timeout=aiohttp.ClientTimeout(GET_TIMEOUT_SECONDS)
            ) as response:
                return self._decode(await response.read(), json_type)
        except ConnectionDropped:
            raise self._not_batchyard_error("it closed the connection") from None
        except RequestFailed as error:
            raise self._not_batchyard_error(f"GET {path} gave: {error}") from None

    @contextlib.asynccontextmanager
    async def _post(
        self, model: str, request: RequestContent, *, stream: bool
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        with _body(request, stream) as body:
            async with self._request("POST", f"/models/{quote(model, safe='')}", data=body) as response:
                yield response

    @contextlib.asynccontextmanager
    async def _request(self, method: str, path: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        url = URL(self.url + path, encoded=True)
        try:
            async with self._session.request(method, url, allow_redirects=False, **options) as response:
                if response.status != HTTPStatus.OK:
                    raise self._error_for(response, await response.read())
                yield response
        except aiohttp.ClientConnectorError as error:
            raise ServerUnreachable(self._why_not_connected(error)) from None
        except TimeoutError:
            raise ServerUnreachable(f"{self.url} does not answer") from None
        except aiohttp.ClientResponseError:
            raise self._not_batchyard_error("its answer is not HTTP") from None
        except aiohttp.ClientError:
            raise ConnectionDropped from None

    def _error_for(self, response: aiohttp.ClientResponse, body: bytes) -> BatchyardError:
        """Return the error that stands for a response other than a 200."""
        try:
            error_body = msgspec.json.decode(body, type=_ErrorBody)
        except (msgspec.DecodeError, UnicodeError):
            # The response is from a proxy, or from some other kind of server.
            moved = f", to {location}" if (location := response.headers.get("Location")) else ""
            error_body = _ErrorBody(
                f"HTTP {response.status} {response.reason}{moved}", f"http_{response.status}"
            )
        if response.status == HTTPStatus.TOO_MANY_REQUESTS:
            seconds = response.headers.get("Retry-After", "")
            return Overloaded(error_body.error, max(int(seconds), 1) if seconds.isdecimal() else 1)
        if response.status == HTTPStatus.UNAUTHORIZED:
            cause = error_body.error.removesuffix(": send the header Authorization: Bearer KEY")
            verb = "check" if self._key else "give one with"
            return Unauthorized(f"{cause}: {verb} --key or BATCHYARD_API_KEY")
        if error_body.code == UnknownModel.code:
            return UnknownModel(error_body.error.replace("GET /models", "`batchyard status`"))
        if error_body.code == LoadError.code:
            return LoadError(error_body.error)
        if error_body.code.startswith("broker_") and response.method == "GET":
            return ServerUnreachable(f"{self.url} cannot serve: {error_body.error}")
        return RequestFailed(error_body.error, error_body.code)

    def _decode(self, body: bytes, json_type: type[T]) -> T:
        try:
            body.decode()  # msgspec.Raw would not check that the body is UTF-8.
            return msgspec.json.decode(body, type=json_type)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise self._not_batchyard_error("its answer is not the JSON that was expected") from None

    def _not_batchyard_error(self, symptom: str) -> ServerUnreachable:
        return ServerUnreachable(
            f"{self.url} does not answer as a Batchyard of this version ({symptom}): check --url"
        )

    def _why_not_connected(self, error: aiohttp.ClientConnectorError) -> str:
        if isinstance(error, aiohttp.ClientProxyConnectionError):
            return f"cannot reach the proxy for {self.url}: check HTTP_PROXY, HTTPS_PROXY and NO_PROXY"
        if isinstance(error.os_error, ConnectionRefusedError):
            return (
                f"nothing listens at {self.url}: start `batchyard serve`, or give --url. "
                "For a cluster, run `kubectl port-forward service/batchyard 8000:80`"
            )
        return f"cannot connect to {self.url}: {error.os_error.strerror or error.os_error}"


@contextlib.contextmanager
def _body(request: RequestContent, stream: bool) -> Iterator[aiohttp.Payload]:
    """Yield the request's body: JSON for a value, raw bytes for a file, or a form for one with parameters."""
    inputs, parameters = request.inputs, request.parameters
    if not isinstance(inputs, bytes | Path):
        fields = {"inputs": inputs} | ({"parameters": parameters} if parameters else {})
        yield aiohttp.BytesPayload(
            msgspec.json.encode(fields | ({"stream": True} if stream else {})), content_type=_JSON
        )
        return
    try:
        file = inputs.open("rb") if isinstance(inputs, Path) else io.BytesIO(inputs)
    except OSError as error:  # The file was removed while it waited to be sent.
        raise RequestFailed(str(error.strerror), UNREADABLE_INPUT) from None
    with file:
        if parameters:
            form = aiohttp.FormData({"parameters": msgspec.json.encode(parameters).decode()})
            form.add_field("file", file, filename="input", content_type=_MEDIA)
            yield form()
        else:
            yield aiohttp.get_payload(file, content_type=_MEDIA, disposition=None)


def _checked_url(text: str) -> str:
    """Validate and normalise the server's URL. No error quotes it, because it may contain a password."""
    try:
        url = URL(text.strip() if "://" in text else f"http://{text.strip()}")
        is_valid = url.scheme in ("http", "https") and url.host and url.port
    except ValueError:
        is_valid = False
    if not is_valid or url.query or url.fragment:
        raise SetupError("--url, or BATCHYARD_URL, must be like http://HOST:PORT")
    if url.user or url.password:
        raise SetupError("--url cannot hold a user or a password: give a key with --key")
    return str(url).rstrip("/")


def _proxy(url: URL) -> str | None:
    """Return a URL's proxy. aiohttp's `trust_env` would look it up on a thread for each request."""
    if url.host in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(url.host or ""):
        return None
    return urllib.request.getproxies().get(url.scheme)
