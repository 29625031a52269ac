"""OpenAI's API for transcriptions and translations, on the speech recognition task."""

from collections.abc import Iterator
from functools import partial
from typing import get_args

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec.structs import replace

from batchyard.errors import InvalidInput, ModelError
from batchyard.gateway.http.call import HttpCall
from batchyard.gateway.http.openapi import Json, for_openai, model_route
from batchyard.gateway.parsing.limits import request_from_values
from batchyard.gateway.protocols.openai import audio_form, transcripts
from batchyard.gateway.protocols.openai.audio_form import AudioForm, ResponseFormat
from batchyard.gateway.requests import InferenceResult
from batchyard.gateway.service import InferenceService

_TASK = "automatic-speech-recognition"

_transcripts = msgspec.json.Decoder(transcripts.Transcript)


def add_routes(router: APIRouter, service: InferenceService) -> None:
    @router.post("/v1/audio/transcriptions", **_described())
    async def transcriptions(request: Request) -> Response:
        """Write down a recording's speech, in the language in which it was spoken."""
        return await _run(service, request, translates=False)

    @router.post("/v1/audio/translations", **_described())
    async def translations(request: Request) -> Response:
        """Write down a recording's speech in English."""
        return await _run(service, request, translates=True)


async def _run(service: InferenceService, request: Request, *, translates: bool) -> Response:
    with HttpCall(service, request) as call:
        call.query("api-version")
        await service.models.require_any_key(call.context.caller)
        form = await call.read(audio_form.parse)
        call.context.model_name = form.model
        model = await call.context.precheck_resolved()
        if model.task not in (_TASK, None):  # A custom model that names no task gets the chance.
            raise InvalidInput(
                f"the model {model.name!r} does not transcribe speech: that takes one whose task is {_TASK}"
            )
        parameters_for = partial(form.parameters_for, translates=translates)
        inference = request_from_values([form.file], False, parameters_for(model), service.settings)

        async def respond(result: InferenceResult) -> Response:
            body = await call.render(result, _render(form, result, translates))
            return call.respond(body, result, {"content-type": transcripts.media_type(form)})

        return await call.answer(replace(inference, parameters_for=parameters_for), respond)


def _render(form: AudioForm, result: InferenceResult, is_translation: bool) -> Iterator[bytes]:
    try:
        transcript = _transcripts.decode(result.replies[0].answer)
    except msgspec.DecodeError as error:
        # A model that names no task never claimed to transcribe, so the mistake is the caller's.
        error_type = ModelError if result.model.task else InvalidInput
        raise error_type(f'on this route, the model must answer with {{"text": "…"}}: {error}') from None
    yield from transcripts.write(transcript, form, is_translation=is_translation)


def _described() -> Json:
    """Describe a route. Swagger UI sends the word "string" for a text field that has no default."""
    optional_text = {"type": "string", "default": ""}
    fields = {
        "file": {"type": "string", "format": "binary"},
        "model": {"type": "string", "example": "whisper"},
        "language": optional_text,
        "prompt": optional_text,
        "response_format": {"type": "string", "enum": list(get_args(ResponseFormat)), "default": "json"},
        "temperature": {"type": "number", "minimum": 0, "maximum": 1, "default": 0},
        "timestamp_granularities[]": {"type": "string", "enum": ["segment"]},
        "stream": {"type": "boolean", "default": False},
    }
    schema = {"type": "object", "required": ["file", "model"], "properties": fields}
    route = for_openai(model_route({"multipart/form-data": {"schema": schema}}))
    route["responses"][200]["content"] = {f"text/{each}": {} for each in ("plain", "vtt", "event-stream")}
    return route
