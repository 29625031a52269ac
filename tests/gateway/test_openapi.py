"""Schemathesis sends generated requests to a real stack. Every answer must match the OpenAPI document."""

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings, strategies
from schemathesis import GenerationMode, checks

CHECKS = [
    checks.not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]
OPEN_PATHS = ("/healthz", "/readyz", "/health", "/ping", "/v2", "/v2/health/live", "/v2/health/ready")


@pytest.mark.parametrize("mode", list(GenerationMode))
def test_generated_requests_get_only_the_documented_answers(gateway, mode):
    statuses = set()
    with requests.Session() as session:
        session.trust_env = False
        schema = schemathesis.openapi.from_dict(gateway.get("/openapi.json").json())
        for operation in (each.ok() for each in schema.get_all_operations()):
            if mode is GenerationMode.NEGATIVE and (
                operation.method.lower() == "get" or operation.path.endswith("/index")
            ):
                continue  # These routes take nothing that could be wrong.

            @settings(
                max_examples=_examples_for(operation),
                derandomize=True,
                database=None,
                deadline=None,
                phases=[Phase.generate],
                suppress_health_check=list(HealthCheck),
            )
            @given(
                operation.as_strategy(generation_mode=mode), strategies.sampled_from(["echo", "echo", None])
            )
            def answers_as_documented(case, model):
                if model and case.path_parameters:
                    case.path_parameters["name"] = model
                if _has_short_timeout(case.headers or {}):
                    del case.headers["Batchyard-Timeout"]
                url = str(gateway.base_url)
                response = case.call(base_url=url, session=session, timeout=30)
                case.validate_response(response, checks=CHECKS)
                statuses.add(response.status_code)

            answers_as_documented()
    assert statuses >= ({200, 404} if mode is GenerationMode.POSITIVE else {400})


def _examples_for(operation):
    if "text-embeddings-inference" in (operation.tags or ()):
        return 4  # Its many routes share their code.
    return 25 if operation.body else 10


def _has_short_timeout(headers):
    """Return whether the timeout is so short that a 504 would be the right answer."""
    try:
        return 0 < float(headers.get("Batchyard-Timeout", "")) < 20
    except (TypeError, ValueError):
        return False


def test_the_document_says_which_routes_take_a_key(gateway):
    document = gateway.get("/openapi.json").json()
    assert document["components"]["securitySchemes"] == {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            takes_key = path not in OPEN_PATHS
            assert ("security" in operation, "401" in operation["responses"]) == (takes_key, takes_key)
