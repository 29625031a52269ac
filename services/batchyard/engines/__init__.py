"""What runs a built-in model's networks. Only this package uses ONNX Runtime.

Nothing here knows about tasks: a `Recipe` names the module that builds the networks.
"""
