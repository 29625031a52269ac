"""A network that imitates a GPU. This file is copied into checkpoints, which name it in `auto_map`."""

import time
from pathlib import Path
from typing import Any

import transformers

FIRST_CALL_SECONDS = 1


class FlatEncoder(transformers.BertModel):
    """Sleeps for a fixed time in each call, whatever the batch, after a slow first call.

    The time is in `milliseconds.txt`, since an unknown key in `config.json` would leave the fast path.
    """

    def __init__(self, config: transformers.BertConfig) -> None:
        super().__init__(config)
        self.seconds = int(Path(config.name_or_path, "milliseconds.txt").read_text()) / 1000
        self.is_first_call = True

    def forward(self, *inputs: Any, **named_inputs: Any) -> Any:
        time.sleep(FIRST_CALL_SECONDS if self.is_first_call else self.seconds)
        self.is_first_call = False
        return super().forward(*inputs, **named_inputs)
