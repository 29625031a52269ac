import numpy as np
import torch
import transformers

from batchyard.engines.pytorch.eager import EagerEngine


def test_in_sixteen_bits_late_positions_of_a_rotary_model_lose_no_more_than_in_transformers(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(
        vocab_size=50, num_hidden_layers=1, head_dim=16, use_cache=False, **sizes
    )
    transformers.Qwen3Model(config).save_pretrained(tmp_path)
    ids = torch.randint(50, (1, 2048))
    full, half = (transformers.AutoModel.from_pretrained(tmp_path, dtype=d) for d in ("float32", "bfloat16"))
    found = EagerEngine({"text": full}, "cpu", "bfloat16", 1).run("text", {"input_ids": ids.numpy()})
    with torch.inference_mode():
        assert np.array_equal(found["last_hidden_state"], half(ids).last_hidden_state.float())
