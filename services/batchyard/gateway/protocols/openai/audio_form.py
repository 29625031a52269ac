"""Reads the form of OpenAI's audio routes, and turns its fields into the speech task's parameters."""

from typing import Annotated, Literal

import msgspec

from batchyard.errors import MalformedRequest
from batchyard.gateway.parsing import bodies, forms, json_text
from batchyard.messages import ServedModel
from batchyard.settings import Settings

ResponseFormat = Literal["json", "text", "srt", "vtt", "verbose_json"]

_USAGE = "send a multipart form: with curl, write -F model=NAME -F file=@PATH"
_MAX_PARTS = 4 * bodies.SPARE_PARTS
_LIST_FIELD = "timestamp_granularities"


class AudioForm(msgspec.Struct, forbid_unknown_fields=True):
    file: bytes
    model: str
    language: str | None = None
    prompt: str | None = None
    response_format: ResponseFormat = "json"
    temperature: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    timestamp_granularities: list[Literal["segment", "word"]] = []
    stream: bool = False
    chunking_strategy: Literal["auto"] = "auto"
    """Only the default is taken, because the model itself decides where its windows end."""

    def parameters_for(self, model: ServedModel, *, translates: bool) -> dict[str, object]:
        """Return only what the caller asked for, so that a model which lacks an option can still answer."""
        has_subtitles = self.response_format in ("srt", "vtt")
        asked = {
            "language": self.language,
            "prompt": self.prompt,
            "temperature": self.temperature,
            "return_timestamps": has_subtitles or bool(self.timestamp_granularities),
            "return_details": has_subtitles or self.response_format == "verbose_json",
        }
        parameters: dict[str, object] = {name: value for name, value in asked.items() if value}
        if translates or "task" in model.parameters:
            parameters["task"] = "translate" if translates else "transcribe"
        if self.temperature == 0 and "temperature" in model.parameters:
            parameters["temperature"] = 0
        if self.temperature and "num_beams" in model.parameters:
            parameters["num_beams"] = 1
        return parameters


def parse(body: bytes, content_type: str, settings: Settings) -> AudioForm:
    kind, options = forms.parse_header(content_type.encode("latin-1"))
    if kind != "multipart/form-data":
        raise MalformedRequest(f"the body is not a form: {_USAGE}")
    fields = _read_fields(forms.split(body, options.get(b"boundary", b""), _MAX_PARTS))
    for name in ("file", "model"):
        if name not in fields:
            raise MalformedRequest(f"the form has no {name!r}: {_USAGE}")
    try:
        form = msgspec.convert(fields, AudioForm, strict=False)
    except msgspec.ValidationError as error:
        reason, _, place = str(error).rpartition(" - at `$.")
        raise MalformedRequest(f"the field {place[:-1]!r} has a bad value: {reason[:200]}") from None
    _check_combinations(form)
    return form


def _read_fields(parts: list[forms.FormPart]) -> dict[str, object]:
    """Return the value of each field. An empty one counts as left out, since a browser sends every field."""
    fields: dict[str, object] = {}
    granularities: list[object] = []
    for part in parts:
        name = part.name.partition("[")[0]  # Clients write a list as `name[]`, and an object as `name[key]`.
        if name not in AudioForm.__struct_fields__ or part.name not in (name, f"{name}[]"):
            known = ", ".join(AudioForm.__struct_fields__)
            raise MalformedRequest(f"the field {part.name[:80]!r} is not supported: this route takes {known}")
        if name == "file":
            value: object = part.content
        elif not (value := json_text.as_text(part.content, part.charset, f"the field {name!r}").decode()):
            continue
        if name == _LIST_FIELD:
            granularities.append(value)
        elif fields.setdefault(name, value) != value:
            raise MalformedRequest(f"the form has {name!r} twice, with different values")
    return fields | {_LIST_FIELD: granularities}


def _check_combinations(form: AudioForm) -> None:
    if "word" in form.timestamp_granularities:
        raise MalformedRequest("'timestamp_granularities' cannot hold word: only segments have timestamps")
    if form.timestamp_granularities and form.response_format in ("json", "text"):
        raise MalformedRequest("'timestamp_granularities' needs the response_format verbose_json")
    if form.stream and form.response_format not in ("json", "text"):
        raise MalformedRequest("'stream' needs the response_format json or text: its events hold only text")
