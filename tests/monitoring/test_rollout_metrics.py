"""Real shadow and canary traffic fills the rollout metrics and the dashboard, and leaves the others alone."""

from prometheus_client.parser import text_string_to_metric_families

from tests.gateway.harness import echo
from tests.monitoring.candidates import with_candidate
from tests.monitoring.prometheus import needs_prometheus, panel_queries, scraping, total
from tests.servers import eventually, free_port

STAGES = ("preprocess", "infer", "postprocess")


def rollout_series(text):
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {(each.name, *each.labels.values()) for each in samples if "_rollout_" in each.name}


def test_a_second_rollout_adds_no_series_and_a_removed_model_loses_them(pool):
    def count(name, **labels):
        return total(pool.get("/metrics").text, name, model="m", **labels)

    serving = echo("m", {"answer": 1}, pinned=True)
    pool.control.publish([with_candidate(serving, echo("m", {"answer": 2}).revision, percent=100)])
    pool.start("gateway", *STAGES)
    pool.wait_until_loaded("m")
    sent = []
    eventually(lambda: sent.append(pool.ask("a", "m")) or count("rollout_compared_answers_total") >= 3)
    assert {each.headers["batchyard-revision"] for each in sent} == {serving.revision_name}
    assert count("rollout_agreed_answers_total") == 0
    assert count("requests_total") == count("key_inputs_total") == len(sent)
    before = rollout_series(pool.get("/metrics").text)

    canary = with_candidate(serving, echo("m", {"answer": 3}).revision, mode="canary", percent=100)
    pool.control.publish([canary])
    eventually(lambda: pool.answer("a", "m") == 3)
    assert pool.ask("a", "m").headers["batchyard-revision"] == canary.candidate.name
    added = rollout_series(pool.get("/metrics").text) - before
    assert {name for name, *_ in added} <= {"batchyard_rollout_state"}

    pool.control.publish([])
    eventually(lambda: not rollout_series(pool.get("/metrics").text))


@needs_prometheus
def test_every_panel_about_rollouts_draws_something(pool, tmp_path):
    pool.control.publish([with_candidate(echo("m", {"answer": 1}), percent=100)])
    pool.start("gateway", monitor_port=(port := free_port()))
    pool.start(*STAGES)
    queries = [each for each in panel_queries() if "batchyard_rollout_" in each]
    assert queries
    with scraping([port], tmp_path) as prometheus:
        eventually(lambda: pool.answer("a", "m") and all(map(prometheus.query, queries)), 60)
        eventually(lambda: [prometheus.value(each) for each in queries if "agreed" in each] == [1], 60)
