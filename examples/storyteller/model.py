"""Streams text from a small language model, one token a step for all the prompts of a batch."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from batchyard import InvalidInput, Model, TensorSpec

MAX_TOKENS = 256
"""The longest prompt, and also the longest continuation, in tokens."""


class Storyteller(Model):
    streaming = True
    inputs = (TensorSpec("text_input", "str", []),)
    outputs = (TensorSpec("text_output", "str", []),)

    def __init__(self, context):
        checkpoint = context.options["checkpoint"]
        self.tokenizer = AutoTokenizer.from_pretrained(
            checkpoint, padding_side="left", truncation_side="left"
        )
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.network = AutoModelForCausalLM.from_pretrained(checkpoint).to(context.device)

    @torch.inference_mode()
    def predict(self, batch):
        limits = [item.parameters.get("max_tokens") for item in batch]
        if not all(isinstance(limit, int) and 0 < limit <= MAX_TOKENS for limit in limits):
            raise InvalidInput(f"max_tokens must be from 1 to {MAX_TOKENS}")
        prompts = [item["text_input"].item() or self.tokenizer.eos_token for item in batch]
        unsent = [[] for _ in batch]
        for count, tokens in enumerate(self.likeliest_tokens(prompts), 1):
            step = []
            for item, limit, token, waiting in zip(batch, limits, tokens, unsent, strict=True):
                waiting.append(token)
                text = self.tokenizer.decode(waiting, skip_special_tokens=True)
                if count == limit or token == self.tokenizer.eos_token_id:
                    item.end()  # This caller's stream closes now, and the others go on.
                elif text.endswith("\ufffd"):  # The token is half of a character, so wait for the rest.
                    text = ""
                if text:
                    waiting.clear()
                step.append({"text_output": text} if text else None)
            yield step  # This generator is closed once every item has ended or lost its caller.

    def likeliest_tokens(self, prompts):
        encoded = self.tokenizer(
            prompts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
        ).to(self.network.device)
        tokens, mask, cache = encoded.input_ids, encoded.attention_mask, None
        while True:
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            output = self.network(
                tokens, attention_mask=mask, position_ids=positions, past_key_values=cache, logits_to_keep=1
            )
            tokens, cache = output.logits.argmax(2), output.past_key_values
            mask = torch.cat([mask, torch.ones_like(tokens)], 1)
            yield tokens[:, 0].tolist()
