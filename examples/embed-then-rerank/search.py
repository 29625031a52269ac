"""Searches the lines of a file in two steps: vectors pick a few quickly, and a reranker reads those closely.

batchyard serve examples/embed-then-rerank
python examples/embed-then-rerank/search.py "How do I store eggs?" examples/embed-then-rerank/passages.txt
"""

import argparse
import json
from pathlib import Path
from urllib.request import urlopen

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("question")
parser.add_argument("file", type=Path)
parser.add_argument("--url", default="http://127.0.0.1:8000")
arguments = parser.parse_args()


def post(route, **body):
    with urlopen(arguments.url + route, json.dumps(body).encode()) as response:
        return json.load(response)


passages = arguments.file.read_text().splitlines()
embedded = post("/v1/embeddings", model="embedder", input=[arguments.question, *passages])
question, *vectors = np.array([each["embedding"] for each in embedded["data"]])
nearest = [passages[at] for at in np.argsort(-(vectors @ question))[:5]]

reranked = post("/v2/rerank", model="reranker", query=arguments.question, documents=nearest, top_n=3)
for result in reranked["results"]:
    print(f"{result['relevance_score']:.3f} {nearest[result['index']]}")
