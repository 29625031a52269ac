"""Implements each workload's model as a user of another server would: from request bodies to answers."""

import io
import json
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.checkpoints import MINILM, MINILM_ON_ONNX, MINILM_TOKENS, RESNET

KIND, PORT = os.environ["PEER_MODEL"], int(os.environ["PEER_PORT"])
BATCH, WORKERS = int(os.environ["PEER_BATCH"]), int(os.environ["PEER_WORKERS"])
THREADS = max(len(os.sched_getaffinity(0)) // WORKERS, 1)
PATH = f"/models/{KIND.partition('-')[0]}"
WAIT_SECONDS = 0.005

Predict = Callable[[Sequence[bytes]], list[Any]]


def load() -> Predict:
    texts = {"text": _text, "text-onnx": _text_on_onnx, "text-lists": _text_lists, "text-peft": _text_on_peft}
    return {**texts, "image": _image, "echo": _echo}[KIND]()


def _inputs(body: Any) -> Any:
    """Return a request's inputs. LitServe passes the body already parsed, and the others pass bytes."""
    return (body if isinstance(body, dict) else json.loads(body))["inputs"]


def _tokenizer(tensors: str) -> Callable[[Sequence[bytes]], Any]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    options = {"padding": True, "truncation": True, "max_length": MINILM_TOKENS}
    return lambda bodies: tokenizer([_inputs(each) for each in bodies], return_tensors=tensors, **options)


def _on_torch(auto_class: str, repository: str) -> tuple[Any, Any]:
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN would make a new plan for each shape.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = getattr(transformers, auto_class).from_pretrained(repository)
    return torch, model.to(device, torch.float16 if device == "cuda" else torch.float32).eval()


def _text() -> Predict:
    return _embedding_with(*_on_torch("AutoModel", MINILM))


def _embedding_with(torch: Any, model: Any) -> Predict:
    tokenize = _tokenizer("pt")

    @torch.inference_mode()
    def predict(bodies: Sequence[bytes]) -> list[Any]:
        tokens = tokenize(bodies).to(model.device)
        summed = (model(**tokens)[0].float() * tokens["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(summed).tolist()

    return predict


def _text_on_peft() -> Predict:
    """Embed each text with the adapter that its request names, which is a folder of `PEER_ADAPTERS`.

    The model has one adapter, whose weights are swapped. With all of them in the model, `set_adapter` would
    visit every adapter's modules at each switch.
    """
    import safetensors.torch
    from peft import PeftModel
    from peft.utils.hotswap import hotswap_adapter_from_state_dict

    folders, (torch, base) = list(Path(os.environ["PEER_ADAPTERS"]).iterdir()), _on_torch("AutoModel", MINILM)
    model = PeftModel.from_pretrained(base, folders[0])
    embed, weights = _embedding_with(torch, model), {}
    for folder in folders:
        saved = safetensors.torch.load((folder / "adapter_model.safetensors").read_bytes())
        weights[folder.name] = {
            key.replace(".weight", ".default.weight"): each for key, each in saved.items()
        }

    def predict(bodies: Sequence[bytes]) -> list[Any]:
        groups, answers = defaultdict(list), {}
        for at, body in enumerate(bodies):
            groups[json.loads(body)["adapter"]].append(at)
        for name, positions in groups.items():
            hotswap_adapter_from_state_dict(model, weights[name], "default", model.peft_config["default"])
            answers.update(zip(positions, embed([bodies[at] for at in positions]), strict=True))
        return [answers[at] for at in range(len(bodies))]

    return predict


def _text_lists() -> Predict:
    """Embed each request's list of texts as one batch, with the checkpoint in `PEER_CHECKPOINT`.

    It encodes its own answers, since the standard library's JSON would take longer than a GPU does.
    """
    import msgspec
    from transformers import AutoTokenizer

    folder = os.environ["PEER_CHECKPOINT"]
    tokenizer, (torch, model) = AutoTokenizer.from_pretrained(folder), _on_torch("AutoModel", folder)

    @torch.inference_mode()
    def embed(texts: str | list[str]) -> Any:
        tokens = tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(model.device)
        summed = (model(**tokens)[0].float() * tokens["attention_mask"][..., None]).sum(1)
        vectors = torch.nn.functional.normalize(summed).tolist()
        return msgspec.json.encode(vectors[0] if isinstance(texts, str) else vectors)

    return lambda bodies: [embed(_inputs(each)) for each in bodies]


def _text_on_onnx() -> Predict:
    import numpy as np
    import onnxruntime
    from huggingface_hub import hf_hub_download

    options, tokenize = onnxruntime.SessionOptions(), _tokenizer("np")
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(hf_hub_download(*MINILM_ON_ONNX), options)

    def predict(bodies: Sequence[bytes]) -> list[Any]:
        tokens = tokenize(bodies)
        summed = (session.run(None, dict(tokens))[0] * tokens["attention_mask"][..., None]).sum(1)
        return (summed / np.linalg.norm(summed, axis=1, keepdims=True)).tolist()

    return predict


def _image() -> Predict:
    from PIL import Image
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(RESNET, backend="pil")
    torch, model = _on_torch("AutoModelForImageClassification", RESNET)

    @torch.inference_mode()
    def predict(bodies: Sequence[bytes]) -> list[Any]:
        pixels = processor(
            [Image.open(io.BytesIO(each)).convert("RGB") for each in bodies], return_tensors="pt"
        )
        scores, classes = model(**pixels.to(model.device, model.dtype)).logits.float().softmax(-1).topk(5)
        return [
            [{"label": model.config.id2label[at], "score": score} for score, at in zip(*row, strict=True)]
            for row in zip(scores.tolist(), classes.tolist(), strict=True)
        ]

    return predict


def _echo() -> Predict:
    return lambda bodies: [len(_inputs(each)) for each in bodies]
