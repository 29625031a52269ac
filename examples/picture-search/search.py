"""Finds the pictures that match some words. SigLIP puts both in one space, so a dot product compares them.

batchyard serve examples/picture-search
python examples/picture-search/search.py "a cat" ~/Pictures/*.jpg
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("words")
parser.add_argument("pictures", nargs="+", type=Path)
parser.add_argument("--url", default="http://127.0.0.1:8000")
arguments = parser.parse_args()


def embed(body):
    with urlopen(f"{arguments.url}/models/siglip", body) as response:
        return json.load(response)


with ThreadPoolExecutor(16) as callers:  # Concurrent requests share batches.
    pictures = np.array(list(callers.map(lambda path: embed(path.read_bytes()), arguments.pictures)))
scores = pictures @ embed(json.dumps({"inputs": f"a photo of {arguments.words}"}).encode())

for at in np.argsort(-scores)[:5]:
    print(f"{scores[at]:.3f} {arguments.pictures[at]}")
