"""Names the published models that are measured. The peers import this module too, so it has no imports."""

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_TOKENS = 256
MINILM_ON_ONNX = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
"""The repository and the file of a third party's ONNX export of MiniLM."""
E5 = "intfloat/e5-small-v2"
RESNET = "microsoft/resnet-50"
