"""The source keeps the rules about names that no linter checks."""

import batchyard


def test_the_public_names_are_these():
    assert batchyard.__all__ == [
        "Context",
        "FatalError",
        "InvalidInput",
        "Item",
        "Model",
        "Processor",
        "Request",
        "TensorSpec",
    ]
