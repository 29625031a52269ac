"""Stand-in networks. This file is copied into checkpoints, which name its classes in `auto_map`."""

import time

import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput, ImageClassifierOutput

STRIDE, SIDE = 32, 224
FIRST_CALL_SECONDS = 1


class FreeClassifier(transformers.ResNetPreTrainedModel):
    """Scores the labels from a 7 by 7 grid of the pixels, so that each photo has an answer of its own."""

    def __init__(self, config: transformers.ResNetConfig) -> None:
        super().__init__(config)
        self.scores = torch.nn.Linear(3 * (SIDE // STRIDE) ** 2, config.num_labels)
        self.post_init()

    def forward(self, pixel_values: torch.Tensor, **_: object) -> ImageClassifierOutput:
        grid = pixel_values[:, :, STRIDE // 2 :: STRIDE, STRIDE // 2 :: STRIDE]
        return ImageClassifierOutput(logits=self.scores(grid.flatten(1)))


class FreeEncoder(transformers.BertModel):
    """Looks each token up, and does nothing else."""

    def forward(self, input_ids: torch.Tensor, **_: object) -> BaseModelOutput:
        return BaseModelOutput(last_hidden_state=self.embeddings.word_embeddings(input_ids))


class FlatEncoder(FreeEncoder):
    """Also sleeps for `config.milliseconds`, whatever the batch, after a slow first call."""

    is_first_call = True

    def forward(self, input_ids: torch.Tensor, **_: object) -> BaseModelOutput:
        time.sleep(FIRST_CALL_SECONDS if self.is_first_call else self.config.milliseconds / 1000)
        self.is_first_call = False
        return super().forward(input_ids)
