"""Builds tiny object detectors with random weights."""

import torch
import transformers

from tests.checkpoints import write_json


def tiny_detector(kind, folder):
    torch.manual_seed(0)
    small = {"num_labels": 5, "num_queries": 12, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
    stages = {"hidden_sizes": [8, 8, 8, 8], "depths": [1, 1, 1, 1], "embedding_size": 8}
    if kind == "Yolos":
        config = transformers.YolosConfig(
            num_labels=5, hidden_size=24, num_hidden_layers=1, intermediate_size=8, initializer_range=0.5
        )
    elif kind == "RTDetr":
        backbone = transformers.RTDetrResNetConfig(**stages, out_indices=[2, 3, 4])
        sizes = {"encoder_in_channels": [8] * 3, "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
        config = transformers.RTDetrConfig(backbone_config=backbone, **sizes, **small)
    else:
        backbone = transformers.ResNetConfig(**stages, out_indices=[4])
        config = transformers.ConditionalDetrConfig(backbone_config=backbone, init_std=0.5, **small)
    transformers.AutoModelForObjectDetection.from_config(config).save_pretrained(folder)
    resizing = {"image_processor_type": f"{kind}ImageProcessor", "size": {"height": 64, "width": 96}}
    if kind == "ConditionalDetr":  # It is saved in this form after fine-tuning.
        resizing |= {"size": {"max_height": 96, "max_width": 96}, "pad_size": {"height": 160, "width": 160}}
    write_json(folder / "preprocessor_config.json", resizing)
    return folder
