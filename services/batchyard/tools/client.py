"""A server's HTTP API, and each way in which a call can fail, in words.

It is on aiohttp because httpx2 spends more on a request than the whole server does, and so `bench` would
measure itself.
"""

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

from batchyard.errors import BatchyardError, LoadError, Overloaded, SetupError, Unauthorized, UnknownModel
from batchyard.telemetry.overview import Overview
from batchyard.tools.inputs import Question

T = TypeVar("T")

CONNECT_SECONDS = 5
LOOK_SECONDS = 10
"""For a GET. A model's answer has the server's own deadline."""
LONGEST_EVENT = 2**27
UNREADABLE = "unreadable_input"

_JSON, _MEDIA = "application/json", "application/octet-stream"


class Unreachable(BatchyardError):
    """No Batchyard answers at the address."""


class Failed(BatchyardError):
    """One request failed, and the next may not."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


class Dropped(Failed):
    def __init__(self) -> None:
        super().__init__("the connection was lost before the answer had come", "connection_lost")


class ModelFacts(msgspec.Struct):
    name: str
    pool: str
    engine: str | None
    optimizing: bool


class _ModelList(msgspec.Struct):
    models: list[ModelFacts]


class _Refusal(msgspec.Struct):
    error: str
    code: str


@dataclass(frozen=True)
class Answer:
    json: msgspec.Raw
    headers: Mapping[str, str]


class Server:
    def __init__(self, url: str, key: str | None) -> None:
        self.url, self._key = _checked_url(url), (key or "").strip()
        if not self._key.isprintable():
            raise SetupError("the key holds a line break or another control character: give one key")

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=_proxy(URL(self.url)),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def overview(self) -> Overview:
        return await self._look("/status", Overview)

    async def names(self) -> list[str]:
        return [model.name for model in (await self._look("/models", _ModelList)).models]

    async def model(self, name: str) -> ModelFacts:
        """By its name or an alias."""
        return await self._look(f"/models/{quote(os.fsencode(name), safe='')}", ModelFacts)

    async def ask(self, model: str, question: Question) -> Answer:
        async with self._post(model, question, stream=False) as response:
            return Answer(self._decode(await response.read(), msgspec.Raw), response.headers)

    async def stream(self, model: str, question: Question) -> AsyncGenerator[Answer, None]:
        """The chunks. Only JSON can ask for a stream, so a file's answer comes as one."""
        async with self._post(model, question, stream=True) as response:
            if response.content_type != "text/event-stream":
                yield Answer(self._decode(await response.read(), msgspec.Raw), response.headers)
                return
            event = b""
            while line := await response.content.readline(max_line_length=LONGEST_EVENT):
                name, _, value = line.strip().partition(b": ")
                if name == b"event" and (event := value) == b"end":
                    return
                if name == b"data" and event == b"error":
                    refusal = self._decode(value, _Refusal)
                    raise Failed(refusal.error, refusal.code)
                if name == b"data":
                    yield Answer(self._decode(value, msgspec.Raw), response.headers)
            raise Dropped

    async def _look(self, path: str, shape: type[T]) -> T:
        try:
            async with self._request("GET", path, timeout=aiohttp.ClientTimeout(LOOK_SECONDS)) as response:
                return self._decode(await response.read(), shape)
        except Dropped:
            raise self._stranger("it closed the connection") from None
        except Failed as error:
            raise self._stranger(f"GET {path} gave: {error}") from None

    @contextlib.asynccontextmanager
    async def _post(
        self, model: str, question: Question, *, stream: bool
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        with _body(question, stream) as body:
            async with self._request("POST", f"/models/{quote(model, safe='')}", data=body) as response:
                yield response

    @contextlib.asynccontextmanager
    async def _request(self, method: str, path: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        url = URL(self.url + path, encoded=True)
        try:
            async with self._session.request(method, url, allow_redirects=False, **options) as response:
                if response.status != HTTPStatus.OK:
                    raise self._refusal(response, await response.read())
                yield response
        except aiohttp.ClientConnectorError as error:
            raise Unreachable(self._why_not_connected(error)) from None
        except TimeoutError:
            raise Unreachable(f"{self.url} does not answer") from None
        except aiohttp.ClientResponseError:
            raise self._stranger("its answer is not HTTP") from None
        except aiohttp.ClientError:
            raise Dropped from None

    def _refusal(self, response: aiohttp.ClientResponse, body: bytes) -> BatchyardError:
        try:
            refusal = msgspec.json.decode(body, type=_Refusal)
        except (msgspec.DecodeError, UnicodeError):  # a proxy's, or a stranger's
            moved = f", to {place}" if (place := response.headers.get("Location")) else ""
            refusal = _Refusal(f"HTTP {response.status} {response.reason}{moved}", f"http_{response.status}")
        if response.status == HTTPStatus.TOO_MANY_REQUESTS:
            seconds = response.headers.get("Retry-After", "")
            return Overloaded(refusal.error, max(int(seconds), 1) if seconds.isdecimal() else 1)
        if response.status == HTTPStatus.UNAUTHORIZED:
            cause = refusal.error.removesuffix(": send the header Authorization: Bearer KEY")
            verb = "check" if self._key else "give one with"
            return Unauthorized(f"{cause}: {verb} --key or BATCHYARD_API_KEY")
        if refusal.code == UnknownModel.code:
            return UnknownModel(refusal.error.replace("GET /models", "`batchyard status`"))
        if refusal.code == LoadError.code:
            return LoadError(refusal.error)
        if refusal.code.startswith("broker_") and response.method == "GET":
            return Unreachable(f"{self.url} cannot serve: {refusal.error}")
        return Failed(refusal.error, refusal.code)

    def _decode(self, body: bytes, shape: type[T]) -> T:
        try:
            body.decode()  # which a Raw would leave unchecked
            return msgspec.json.decode(body, type=shape)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise self._stranger("its answer is not the JSON that was expected") from None

    def _stranger(self, sign: str) -> Unreachable:
        return Unreachable(f"{self.url} does not answer as a Batchyard of this version ({sign}): check --url")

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
def _body(question: Question, stream: bool) -> Iterator[aiohttp.Payload]:
    inputs, parameters = question.inputs, question.parameters
    if not isinstance(inputs, bytes | Path):
        fields = {"inputs": inputs} | ({"parameters": parameters} if parameters else {})
        yield aiohttp.BytesPayload(
            msgspec.json.encode(fields | ({"stream": True} if stream else {})), content_type=_JSON
        )
        return
    try:
        file = inputs.open("rb") if isinstance(inputs, Path) else io.BytesIO(inputs)
    except OSError as error:  # it has gone while it waited for its turn
        raise Failed(str(error.strerror), UNREADABLE) from None
    with file:
        if parameters:
            form = aiohttp.FormData({"parameters": msgspec.json.encode(parameters).decode()})
            form.add_field("file", file, filename="input", content_type=_MEDIA)
            yield form()
        else:
            yield aiohttp.get_payload(file, content_type=_MEDIA, disposition=None)


def _checked_url(text: str) -> str:
    """No message quotes it, since it may hold a password."""
    try:
        url = URL(text.strip() if "://" in text else f"http://{text.strip()}")
        is_sound = url.scheme in ("http", "https") and url.host and url.port
    except ValueError:
        is_sound = False
    if not is_sound or url.query or url.fragment:
        raise SetupError("--url, or BATCHYARD_URL, must be like http://HOST:PORT")
    if url.user or url.password:
        raise SetupError("--url cannot hold a user or a password: give a key with --key")
    return str(url).rstrip("/")


def _proxy(url: URL) -> str | None:
    """Read once. aiohttp's own `trust_env` would do so on a thread for each request."""
    if url.host in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(url.host or ""):
        return None
    return urllib.request.getproxies().get(url.scheme)
