"""Exports networks to ONNX in a separate process, stores the graphs, and runs them on ONNX Runtime."""
