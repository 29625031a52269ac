"""The libraries that run exports report nothing to their makers."""

import importlib.util
import os
import subprocess
import sys

import pytest

# Both libraries store an id in the home folder before they send anything. The import of OpenVINO's sender is
# stopped here, so that this test sends nothing even when it fails.
SCRIPT = """
import importlib, os, sys

class Tripwire:
    def find_spec(self, name, path, target=None):
        if name == "openvino_telemetry":
            sys.exit("OpenVINO imported its telemetry")

sys.meta_path.insert(0, Tripwire())
importlib.import_module(sys.argv[1])
assert not {"onnxruntime", "openvino"} & set(sys.modules), "these may be imported only after the last fork"
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
importlib.import_module(sys.argv[2])
"""


@pytest.mark.parametrize("library", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("program", ["infer.program", "workers.program", "engines.onnx.export_process"])
def test_a_library_starts_no_telemetry_and_writes_nothing_at_home(program, library, tmp_path):
    if not importlib.util.find_spec(library):
        pytest.skip(f"{library} is not installed on this platform")
    # The environment is new, since the libraries also keep quiet when a variable says that this is a CI run.
    environment = {"HOME": str(tmp_path), "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    command = [sys.executable, "-c", SCRIPT, f"batchyard.{program}", library]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (ended.returncode, list(tmp_path.iterdir())) == (0, []), ended.stderr
