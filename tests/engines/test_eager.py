import numpy as np
import torch
import transformers

from batchyard.engines.pytorch.eager import EagerEngine
from batchyard.tasks.networks.pretrained import load_pretrained


def test_in_sixteen_bits_late_positions_of_a_rotary_model_lose_no_more_than_in_transformers(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(
        vocab_size=50, num_hidden_layers=1, head_dim=16, use_cache=False, **sizes
    )
    transformers.Qwen3Model(config).save_pretrained(tmp_path)
    ids = torch.randint(50, (1, 2048))
    ours = load_pretrained(transformers.AutoModel, tmp_path, False, "bfloat16")
    half = transformers.AutoModel.from_pretrained(tmp_path, dtype="bfloat16")
    found = EagerEngine({"text": ours}, "cpu", "bfloat16", 1).run("text", {"input_ids": ids.numpy()})
    with torch.inference_mode():
        assert np.array_equal(found["last_hidden_state"], half(ids).last_hidden_state.float())
