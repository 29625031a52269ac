"""Records the fixtures of a release by running its code:  python -m tests.compatibility.record COMMIT

The fixtures go to `releases/VERSION/recorded`. A new version starts with a copy of the newest one's
`inputs`: add the release's new fields, routes and values there, and record again. Never record an old
version from a newer commit, since that would hide exactly the changes that the tests are there to find.
"""

import io
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
import transformers
import yaml

from tests.compatibility import declared
from tests.compatibility.codebase import REPOSITORY, Codebase
from tests.compatibility.installation import DOWNLOADS, answers, installed
from tests.compatibility.release import Release
from tests.compatibility.standins import KubernetesApi, ModelHost


def record(commit, scratch):
    with tarfile.open(fileobj=io.BytesIO(git_archive(commit))) as archive:
        archive.extractall(scratch / "source", filter="data")
    codebase = Codebase(scratch / "source")
    release = Release(codebase.version)
    if not release.inputs.exists():
        shutil.copytree(Release.all()[-1].inputs, release.inputs)
    release.recorded.mkdir(exist_ok=True)
    record_declarations(codebase, release)
    record_installation(codebase, release, scratch)


def git_archive(commit):
    return subprocess.check_output(["git", "archive", commit], cwd=REPOSITORY)


def record_declarations(codebase, release):
    for name, found in declared.python_interfaces(codebase).items():
        release.save(name, found)
    release.save("resource-fields", declared.resource_fields(codebase))
    release.save("chart-values", declared.chart_values(codebase))
    defaults = (codebase.root / "charts/batchyard/values.yaml").read_text()
    release.save("default-values", yaml.safe_load(defaults))
    release.save("chart-objects", declared.chart_objects(codebase, release))


def record_installation(codebase, release, scratch):
    code = release.model_files()
    host = ModelHost({"org/bert": tiny_checkpoint(scratch / "bert"), "org/code": code, "bucket/code": code})
    api = KubernetesApi()
    for resource in release.resources("resources.yaml") + release.resources("cluster-only.yaml"):
        api.apply(resource)
    with installed(codebase, release, scratch, api, host) as installation:
        installation.start_operator()
        installation.start_pods()
        installation.wait_until_settled()
        installation.stop_operator()  # It has no watches here, so only a new one would see the edits.
        for resource in release.resources("edits.yaml"):
            api.apply(resource)
        installation.start_operator()
        installation.wait_until_settled()
        release.save("answers", answers(installation.client, release.input("requests.yaml")))
        release.save("routes", installation.routes())
        release.save("tool-outputs", installation.tool_outputs())
        release.save("metrics", installation.metrics())
        release.save("pool-objects", installation.pool_objects())
        release.save("statuses", installation.statuses())
        release.save("namespace", api.snapshot())
    with tarfile.open(release.downloads, "w:gz") as archive:
        archive.add(scratch / DOWNLOADS, ".")


def tiny_checkpoint(folder):
    """Return the files of a random BERT with one score, which can both rank texts and embed them."""
    torch.manual_seed(0)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "dog"]
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(
        vocab_size=len(tokens), max_position_embeddings=8, num_labels=1, initializer_range=0.5, **sizes
    )
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab={token: at for at, token in enumerate(tokens)}).save_pretrained(folder)
    return {file.name: file.read_bytes() for file in folder.iterdir()}


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as name:
        record(sys.argv[1], Path(name))
