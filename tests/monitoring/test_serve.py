"""Checks the traces, logs, metrics and status of `batchyard serve`."""

import json
import re
import secrets

from tests.gateway.grpc_client import GrpcClient, text_request
from tests.monitoring.prometheus import total
from tests.servers import eventually, is_listening

STAGES = ("preprocess", "infer", "postprocess")
CALLERS_SPAN = "00f067aa0ba902b7"


def traced(flags="01"):
    trace = secrets.token_hex(16)
    return trace, {"traceparent": f"00-{trace}-{CALLERS_SPAN}-{flags}"}


def spans_of(collector, trace, count):
    def arrived():
        return [span for span in collector.spans if span.trace == trace]

    eventually(lambda: len(arrived()) >= count, 60)
    return arrived()


def records(stack):
    return [
        json.loads(line) for line in stack.log().splitlines() if line.startswith("{") and line.endswith("}")
    ]


def test_one_trace_runs_from_the_caller_through_four_processes(stack, collector):
    trace, headers = traced()
    response = stack.ask({"infer": 0.2}, headers=headers)
    spans = {span.name: span for span in spans_of(collector, trace, 7)}
    request = spans.pop("request")
    assert (request.service, request.parent) == ("batchyard-gateway", CALLERS_SPAN)
    assert request.attributes["batchyard.request_id"] == response.headers["x-request-id"]
    assert {name: (span.service, span.parent) for name, span in spans.items()} == {
        stage + part: (f"batchyard-{stage}", request.id) for stage in STAGES for part in ("-wait", "")
    }
    revision = response.headers["batchyard-revision"]
    assert {span.attributes["batchyard.revision"] for span in (request, *spans.values())} == {revision}
    assert request.attributes["batchyard.candidate"] is False
    assert len({request.pid, *(span.pid for span in spans.values())}) == 4
    assert spans["infer"].pid == response.json()["pid"]
    assert spans["infer"].end - spans["infer"].start >= 0.2
    times = [request.start, *(spans[stage].end for stage in STAGES), request.end]
    assert times == sorted(times)


def test_a_grpc_call_and_each_request_of_a_stream_join_the_callers_trace(stack, collector):
    trace, headers = traced()
    metadata = [*headers.items(), ("authorization", stack.headers["authorization"])]
    with GrpcClient(stack.grpc_address) as client, client.stream(metadata=metadata) as (send, responses):
        client.infer(text_request("probe", "1"), metadata=metadata)
        send(text_request("probe", "1"))
        assert not next(responses).error_message
    spans = spans_of(collector, trace, 14)
    requests = {span.id: span.parent for span in spans if span.name == "request"}
    assert list(requests.values()) == [CALLERS_SPAN] * 2
    assert {span.parent for span in spans if span.name == "infer"} == requests.keys()


def test_a_trace_shows_the_stage_that_failed_and_quotes_nothing(stack, collector):
    trace, headers = traced()
    assert stack.ask({"infer": "raise", "say": "hush"}, headers=headers).status_code == 500
    spans = spans_of(collector, trace, 5)
    assert {span.name: span.error for span in spans if span.error} == dict.fromkeys(
        ("infer", "request"), "model_error"
    )
    assert "hush" not in repr(spans) and "broke" not in repr(spans)


def test_long_lists_streams_and_unsampled_callers_make_few_spans(stack, collector):
    (unsampled, quiet), (listed, many), (streamed, chunked) = traced("00"), traced(), traced()
    stack.answer(1, headers=quiet)
    stack.answer(list(range(100)), headers=many)
    assert stack.ask({"name": "a", "count": 30}, "count", chunked, stream=True).text.count("data:") == 30
    assert len(spans_of(collector, streamed, 7)) == 7
    assert len(spans_of(collector, listed, 1 + 16 * 6)) == 1 + 16 * 6
    assert spans_of(collector, unsampled, 0) == []


def test_a_caller_with_no_usable_traceparent_starts_a_trace(stack, collector):
    stack.answer(1, headers={"traceparent": "nonsense", "x-request-id": "fresh"})
    (root,) = eventually(
        lambda: [s for s in collector.spans if s.attributes.get("batchyard.request_id") == "fresh"]
    )
    assert not root.parent and len(spans_of(collector, root.trace, 7)) == 7


def test_logs_carry_the_request_id_and_hold_no_input_or_key(stack):
    response = stack.ask({"dtype": "my-secret-input"}, headers={"x-request-id": "look-for-me"})
    assert response.status_code == 500 and "my-secret-input" in response.text
    stack.post("/embed-text?text=my-secret-input&model=my-secret-input")
    stack.answer(1, headers=traced()[1] | {"tracestate": "my-secret-input"})

    def mine():
        return {each["role"]: each for each in records(stack) if each.get("request_id") == "look-for-me"}

    eventually(lambda: len(mine()) == 2)
    assert {each["revision"] for each in mine().values()} == {response.headers["batchyard-revision"]}
    assert re.fullmatch(r"probe: 500 model_error in \d+ ms, key env#1", mine()["gateway"]["message"])
    assert re.search(
        r'probe\.py", line \d+, in preprocess\n.*\nTypeError\n',
        mine()["shared-preprocess"]["traceback"],
        re.S,
    )
    assert "my-secret-input" not in stack.log() and "sk-for-all" not in stack.log()


def test_what_is_wrong_with_an_answer_is_told_to_its_caller_and_not_to_the_log(stack):
    response = stack.ask({"answer": "not json"}, headers={"x-request-id": "no-json"})
    assert "an instance of object" in response.text
    (record,) = eventually(
        lambda: [r for r in records(stack) if r.get("request_id") == "no-json" and "traceback" in r]
    )
    assert "ModelError" in record["traceback"] and "an instance of object" not in stack.log()


def test_an_error_has_the_timing_of_the_stages_that_it_reached(stack):
    timing = stack.ask({"preprocess": 0.1, "infer": "refuse"}).headers["server-timing"]
    names = re.findall(r"([\w-]+);dur=", timing)
    assert names == ["preprocess-wait", "preprocess", "infer-wait", "infer", "total"]
    assert float(re.search(r"preprocess;dur=([\d.]+)", timing)[1]) >= 100
    assert re.search(r'infer;dur=[\d.]+;desc="failed"', timing)


def test_the_gateway_serves_the_sum_of_all_processes_and_only_to_a_key(stack, callers):
    list(callers.map(lambda _: stack.answer({"preprocess": 0.01, "postprocess": 0.01}, "counted"), range(60)))
    assert stack.post("/v2/models/counted/generate", json={"text_input": "a"}).status_code == 200
    assert stack.post("/models/counted?a=1").status_code == 400
    assert stack.post("/v2/models/counted/infer?a=1").status_code == 400
    assert stack.post("/embed-text?model=counted&text=a").status_code == 422
    assert stack.post("/v2/repository/index", json={}).status_code == 200
    text = stack.get("/metrics").text
    assert total(text, "requests_total", model="counted", outcome="ok") == 61
    assert total(text, "requests_total", model="counted") == 64
    assert total(text, "requests_total", model="", outcome="ok") == 0
    assert [total(text, "stage_work_seconds_count", model="counted", stage=each) for each in STAGES] == [
        61
    ] * 3
    for path in ("/metrics", "/status"):
        assert stack.get(path, headers={"authorization": "Bearer wrong"}).status_code == 401


def test_serve_opens_no_port_for_metrics_that_asks_for_no_key(stack):
    assert not is_listening(stack.monitor_port)


def test_an_open_stream_is_not_mistaken_for_a_stalled_item(stack, gate, callers):
    def slowest():
        (pool,) = stack.get("/status").json()["pools"]
        return {each["name"]: each["traffic"]["slowest"] for each in pool["models"]}

    streamed = callers.submit(
        stack.ask, {"name": "a", "count": 3, "at": {"2": gate.path}}, "long", stream=True
    )
    gate.reached()
    later = callers.submit(stack.answer, {"preprocess": gate.path}, "late")
    assert eventually(lambda: (found := slowest())["late"] and found)["long"] is None
    gate.open()
    assert streamed.result().text.count("data:") == 3 and later.result()


def test_a_stream_that_breaks_counts_as_an_error(stack):
    response = stack.ask({"name": "a", "count": 9, "at": {"3": "raise"}}, "count", stream=True)
    assert response.status_code == 200 and "event: error" in response.text
    assert total(stack.get("/metrics").text, "requests_total", model="count", outcome="model_error") == 1
