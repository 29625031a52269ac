"""Names the published checkpoints that the tests use, and the recordings to try them on."""

import functools
from pathlib import Path

import huggingface_hub

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
SIGLIP = "google/siglip-base-patch16-224"
RESNET = "microsoft/resnet-50"
VIT = "google/vit-base-patch16-224"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NER = "dslim/bert-base-NER"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
DINO = "facebook/dinov2-small"
DETR = "facebook/detr-resnet-50"
TIMM = "timm/resnet18.a1_in1k"
WHISPER = "openai/whisper-tiny"
WAV2VEC = "facebook/wav2vec2-base-960h"

SHORT_SPEECH, LONG_SPEECH = (
    Path(__file__).parent / f"tasks/speech/{name}.opus" for name in ("short", "long")
)


@functools.cache
def folder(name):
    """Download a checkpoint into the Hugging Face cache, which Batchyard reads too, and return its folder."""
    patterns = ["*.json", "*.txt", "*.model", "model.safetensors"]
    return huggingface_hub.snapshot_download(name, allow_patterns=patterns)


def pinned(name):
    return f"hf://{name}@{Path(folder(name)).name}"
