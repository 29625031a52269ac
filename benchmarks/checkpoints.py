"""The published models that are measured. The peers read this too, so it imports nothing."""

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_TOKENS = 256
MINILM_ON_ONNX = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
"""The repository and the file of someone's own export of it."""
E5 = "intfloat/e5-small-v2"
RESNET = "microsoft/resnet-50"
