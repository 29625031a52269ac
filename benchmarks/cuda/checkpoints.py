"""Builds the check's checkpoints: the architectures of real models, with random weights.

A quick trial keeps the widths and has fewer layers. Each builder runs in a process of its own.
"""

import multiprocessing
import shutil
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from batchyard.system.hardware import usable_cpus
from benchmarks import checked_requests, corpus
from benchmarks.paths import BUILD_DIR
from benchmarks.scenario import ScenarioOptions

UNKNOWN_TOKEN = "[ADDED]"
"""The tokenizer of `overflowing` knows this token, and the network has no embedding for it."""
WHISPER_NGRAM = 8
"""No run of this many tokens occurs twice. Random weights would loop, and the server ends a loop early."""

Builder = Callable[[Any, ScenarioOptions], list[Any]]
"""Given the module `transformers`, returns the parts of a checkpoint."""


def whisper_tokens(options: ScenarioOptions) -> int:
    """Return the length of each transcript. The full one is about what 30 s of fast speech gives."""
    return options.size(128, 16)


def folder(name: str, options: ScenarioOptions) -> Path:
    return BUILD_DIR / "cuda" / options.size("full", "quick") / name


def source(name: str, options: ScenarioOptions) -> str:
    return f"file://{folder(name, options)}"


def build_all(options: ScenarioOptions) -> None:
    missing = [name for name in BUILDERS if not folder(name, options).exists()]
    with ProcessPoolExecutor(max(usable_cpus() // 2, 1), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_build, missing, [options] * len(missing)))


def _build(name: str, options: ScenarioOptions) -> None:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    draft = folder(f"{name}.draft", options)
    shutil.rmtree(draft, ignore_errors=True)
    with torch.no_grad():
        for part in BUILDERS[name](transformers, options):
            part.save_pretrained(draft)
    draft.rename(folder(name, options))


def _wordpiece(transformers: Any) -> Any:
    """Return a tokenizer trained on the texts that the check sends, so that their lengths are realistic."""
    return transformers.BertTokenizer(model_max_length=512).train_new_from_iterator(
        corpus.texts(), 4000, show_progress=False
    )


def _bert(transformers: Any, options: ScenarioOptions) -> list[Any]:
    config = transformers.BertConfig(num_hidden_layers=options.size(12, 1))
    return [transformers.BertModel(config), _wordpiece(transformers)]


def _overflowing(transformers: Any, options: ScenarioOptions) -> list[Any]:
    """A BERT whose weights fit float16 and whose activations do not, as in embedders based on Gemma."""
    tokenizer = _wordpiece(transformers)
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=2, vocab_size=len(tokenizer)))
    model.encoder.layer[0].intermediate.dense.weight.mul_(1000)
    model.encoder.layer[0].output.dense.weight.mul_(1000)
    tokenizer.add_tokens([UNKNOWN_TOKEN], special_tokens=True)
    return [model, tokenizer]


def _t5(transformers: Any, options: ScenarioOptions) -> list[Any]:
    """An encoder the size of flan-t5-small's, which also needs its `wo` layers in float32."""
    config = transformers.T5Config(num_layers=options.size(8, 2), d_ff=1024, feed_forward_proj="gated-gelu")
    model = transformers.T5EncoderModel(config)
    for block in model.encoder.block:
        block.layer[-1].DenseReluDense.wo.weight.mul_(100_000)
    return [model, _wordpiece(transformers)]


def _resnet(transformers: Any, options: ScenarioOptions) -> list[Any]:
    """ResNet-50. Its batch norms are fitted to photos, without which its activations grow without bound."""
    import io

    import torch
    from PIL import Image

    config = transformers.ResNetConfig(depths=options.size([3, 4, 6, 3], [1, 1, 1, 1]), num_labels=1000)
    model = transformers.ResNetForImageClassification(config).train()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            if name.endswith("layer.2.normalization"):  # training leaves each residual branch small
                module.weight.fill_(0.2)
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 224}, crop_pct=0.875)
    model(**processor([Image.open(io.BytesIO(each)) for each in photos()], return_tensors="pt"))
    return [model.eval(), processor]


def _clip(transformers: Any, options: ScenarioOptions) -> list[Any]:
    """CLIP ViT-L/14."""
    tokenizer = _wordpiece(transformers)
    text = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    text |= {"num_hidden_layers": options.size(12, 1), "eos_token_id": tokenizer.sep_token_id}
    vision = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "patch_size": 14}
    vision |= {"num_hidden_layers": options.size(24, 1)}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=768)
    return [transformers.CLIPModel(config), tokenizer, transformers.CLIPImageProcessorPil()]


def _whisper(transformers: Any, options: ScenarioOptions) -> list[Any]:
    """Whisper large-v3, saved in float16 as the real one is. Token N is the word "wN"."""
    words, layers, width = 50257, options.size(32, 2), options.size(1280, 320)
    markers = ["endoftext", "startoftranscript", "en", "translate", "transcribe", "startofprev"]
    markers = [f"<|{name}|>" for name in (*markers, "nospeech", "notimestamps")]
    end, start, english, translate, transcribe, *_, no_timestamps = range(words, words + len(markers))
    vocabulary = {token: at for at, token in enumerate([*(f"Ġw{n}" for n in range(words)), *markers])}
    tokenizer = transformers.WhisperTokenizer(vocabulary, [], additional_special_tokens=markers)
    ids = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end, "decoder_start_token_id": start}
    sizes = {"layers": layers, "attention_heads": 20, "ffn_dim": 4 * width}
    config = transformers.WhisperConfig(
        vocab_size=51866,
        num_mel_bins=128,
        d_model=width,
        init_std=1.5 * width**-0.5,  # with smaller weights, every sound gives the same transcript
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
        **ids,
    )
    model = transformers.WhisperForConditionalGeneration(config).half()
    model.generation_config = transformers.GenerationConfig(
        max_length=whisper_tokens(options),
        is_multilingual=True,
        lang_to_id={"<|en|>": english},
        task_to_id={"translate": translate, "transcribe": transcribe},
        no_timestamps_token_id=no_timestamps,
        suppress_tokens=list(range(words, config.vocab_size)),
        no_repeat_ngram_size=WHISPER_NGRAM,
        **ids,
    )
    return [model, tokenizer, transformers.WhisperFeatureExtractor(feature_size=128)]


def _for_the_library(builder: Builder) -> Builder:
    """Return a builder of the same model with few layers, and a setting that the fast path does not know."""

    def build(transformers: Any, _: ScenarioOptions) -> list[Any]:
        model, *parts = builder(transformers, ScenarioOptions(quick=True))
        model.config.temperature_scale = 1.5
        return [model, *parts]

    return build


def photos() -> list[bytes]:
    return checked_requests.photos((256, 256), quality=90, subjects=checked_requests.SUBJECTS[:4])


BUILDERS: dict[str, Builder] = {
    "whisper": _whisper,  # the slowest starts first
    "clip": _clip,
    "bert": _bert,
    "resnet": _resnet,
    "overflowing": _overflowing,
    "t5": _t5,
    "library-bert": _for_the_library(_bert),
    "library-resnet": _for_the_library(_resnet),
}
