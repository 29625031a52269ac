"""Calls LiteLLM, whose model names begin with the provider whose API it should speak."""

from pathlib import Path

import litellm


def embed(model, base, texts, **options):
    response = litellm.embedding(model, texts, api_base=base, api_key="unused", **options)
    return [each["embedding"] for each in response.data]


def rerank(model, base, query, documents):
    return litellm.rerank(model, query, documents, api_base=base, api_key="unused").results


def transcribe(model, base, path):
    with Path(path).open("rb") as file:
        return litellm.transcription(model, file, api_base=base, api_key="unused").text
