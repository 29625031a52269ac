"""Helpers for the fine-tunes' tests: tiny bases of each model type, trained adapters, and mixed batches."""

import json
from pathlib import Path

import peft
import torch
import transformers

from batchyard import Request
from batchyard.tasks.checked_model import CheckedModel
from tests.checkpoints import WORDS, Pipeline, write_json

AUTO_CLASSES = {
    "FEATURE_EXTRACTION": transformers.AutoModel,
    "SEQ_CLS": transformers.AutoModelForSequenceClassification,
    "TOKEN_CLS": transformers.AutoModelForTokenClassification,
    "QUESTION_ANS": transformers.AutoModelForQuestionAnswering,
    None: transformers.AutoModelForImageClassification,
}
_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_OWN_SETTINGS = {
    "distilbert": {"dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 2},
    "electra": _SIZES | {"embedding_size": 8},
    "modernbert": _SIZES
    | {"local_attention": 8, "classifier_pooling": "mean"}
    | dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 2),
}


def tiny_base(folder: Path, model_type: str = "bert", seed: int = 0, auto_class=None, **more) -> Path:
    """Save a base with the layers that a pretrained one has: a pooler, or ModernBERT's prediction head."""
    torch.manual_seed(seed)
    settings = _OWN_SETTINGS.get(model_type, _SIZES) | {"initializer_range": 0.3} | more
    if model_type == "vit":
        settings["image_size"] = 32
        write_json(
            folder / "preprocessor_config.json", {"image_processor_type": "ViTImageProcessor", "size": 32}
        )
    else:
        tokens = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
        settings |= {"vocab_size": len(tokens), "max_position_embeddings": 50, "pad_token_id": 1}
        types = ["token_type_ids"] if model_type in ("bert", "electra") else []
        transformers.BertTokenizer(
            vocab={token: at for at, token in enumerate(tokens)},
            do_lower_case=False,
            model_max_length=48,
            model_input_names=["input_ids", *types, "attention_mask"],
        ).save_pretrained(folder)
    usual = transformers.AutoModelForMaskedLM if model_type == "modernbert" else transformers.AutoModel
    config = transformers.AutoConfig.for_model(model_type, **settings)
    (auto_class or usual).from_config(config).save_pretrained(folder)
    return folder


def pretend_to_train(model) -> None:
    with torch.no_grad():
        for weight in (each for each in model.parameters() if each.requires_grad):
            weight.add_(torch.randn_like(weight) / 6)


def save_adapter(folder: Path, base: Path, task_type="FEATURE_EXTRACTION", labels=None, **lora):
    """Save an adapter whose weights all differ from their initial values, and return its `PeftModel`."""
    head = {"num_labels": labels, "ignore_mismatched_sizes": True} if labels else {}
    model = AUTO_CLASSES[task_type].from_pretrained(base, **head)
    config = peft.LoraConfig(task_type=task_type, **{"r": 2, "target_modules": "all-linear"} | lora)
    adapted = peft.get_peft_model(model, config).eval()
    pretend_to_train(adapted)
    adapted.save_pretrained(folder)
    return adapted


def edit(file: Path, **changes) -> None:
    write_json(file, json.loads(file.read_text()) | changes)


class Served(Pipeline):
    """A pipeline whose items can go into a sibling's batch."""

    def __init__(self, source, settings, base=None, **fields) -> None:
        super().__init__(source, settings, **fields | ({"base": f"file://{base}"} if base else {}))
        self.wrapped = CheckedModel(self.model, self.fetched.revision)

    def item(self, sent, **parameters):
        return self.wrapped.item(dict(self.before.preprocess(Request(sent, parameters))), parameters)

    def outputs(self, sent, **parameters):
        """Return the model's one output tensor for an input."""
        return only(self.wrapped.outputs(self.wrapped.predict([self.item(sent, **parameters)])[0]))


def only(outputs):
    (tensor,) = outputs.values()
    return tensor


@torch.no_grad()
def expected_outputs(model, base: Path, sent):
    """Return a library model's logits for one input, or else its mean state or its pooled image."""
    if (base / "preprocessor_config.json").exists():
        result = model(**transformers.AutoImageProcessor.from_pretrained(base)(sent, return_tensors="pt"))
        return (result.logits if "logits" in result else result.pooler_output)[0].numpy()
    texts = [sent] if isinstance(sent, str) else sent
    result = model(
        **transformers.AutoTokenizer.from_pretrained(base)(*texts, truncation=True, return_tensors="pt")
    )
    return (result.logits[0] if "logits" in result else result.last_hidden_state[0].mean(0)).numpy()
