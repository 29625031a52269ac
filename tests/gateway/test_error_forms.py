"""Each path's errors have the form that its clients read."""

import json

import pytest

from batchyard.errors import UnknownModel
from batchyard.gateway.http.errors import error_body

OPENAI = {"error": {"message": "no", "type": "invalid_request_error", "param": None, "code": "unknown_model"}}
NATIVE = {"error": "no", "code": "unknown_model"}
COHERE_AND_TEI = NATIVE | {"message": "no", "detail": "no", "error_type": "unknown_model"}


@pytest.mark.parametrize(
    ("form", "paths"),
    [
        (OPENAI, "/embeddings /v1/embeddings /v1/audio/translations /v1/models /v1/models/org/name"),
        (OPENAI, "/tei/a/embeddings /tei/org/name/v1/embeddings /infinity/embeddings"),
        (COHERE_AND_TEI, "/ /embed /embed_all /info /rerank /v1/rerank /v2/embed /tei/a /tei/org/name/embed"),
        (NATIVE, "/v1/models/a:predict /v1/models/org/name:explain /embed-text /models/embeddings"),
    ],
)
def test_the_path_decides_the_form(form, paths):
    for path in paths.split():
        assert json.loads(error_body(UnknownModel("no"), path)) == form, path
