"""promtool runs each alert on series that should set it off, and on some that should not."""

import subprocess

import pytest
import yaml

from tests.monitoring.prometheus import ALERTS, PROMTOOL, alert_rules, needs_prometheus

pytestmark = needs_prometheus

ANSWERS = 'requests_total{model="m", status="200"}'
QUEUED = 'queue_depth{pool="p", stage="infer", model="m"}'
BUSY = 'busy_seconds_total{pool="p", stage="infer", model="m"}'

CASES = {
    # Each alert has its background series, the series that decides, and that series' bad and good values.
    "BatchyardRequestsFail": (
        {ANSWERS: "0+90x30"},
        'requests_total{model="m", status="504"}',
        "0+9x30",
        "0+2x30",
    ),
    "BatchyardOverloaded": (
        {ANSWERS: "0+90x30"},
        'requests_total{model="m", status="429"}',
        "0+9x30",
        "0+2x30",
    ),
    "BatchyardStageStandsStill": ({QUEUED: "5+0x30"}, BUSY, "7+0x30", "7+1x30"),
    "BatchyardModelCannotLoad": ({}, 'model_failed{pool="p", model="m"}', "1+0x30", "0+0x27 1 1 1"),
    "BatchyardUpdateRejected": (
        {'rollout_state{pool="p", model="other", state="waiting"}': "1+0x30"},
        'rollout_state{pool="p", model="m", state="rejected"}',
        "_x30 1",
        "1+0x28 stale",
    ),
    "BatchyardBreakerOpen": (
        {'breaker_open{pool="p", model="m", key=""}': "0+0x30"},
        'breaker_open{pool="p", model="m", key="k"}',
        "_x30 1",
        "1+0x28 stale",
    ),
    "BatchyardProcessesDie": (
        {},
        'process_restarts_total{pool="p", stage="infer"}',
        "0+1x30",
        "9+0x25 10+0x5",
    ),
    "BatchyardRedisAway": ({}, "redis_up", "0+0x30", "1+0x29 0"),
    "BatchyardOperatorFails": ({}, "reconcile_errors_total", "0+5x30", "0+0x25 0+5x5"),
    "BatchyardOperatorDown": (
        {'operator_leader{pod="follower"}': "0+0x30"},
        "operator_leader",
        "1+0x20 stale",
        "1+0x28 0 0",
    ),
    "BatchyardGatewaysDown": ({}, "redis_up", "1+0x20 stale", "1+0x29 stale"),
}
HEALTHY = {"redis_up": "1+0x30", "operator_leader": "1+0x30"}


def promtool(*arguments):
    done = subprocess.run([PROMTOOL, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_rules_are_valid():
    promtool("check", "rules", ALERTS)


@pytest.mark.parametrize(
    ("alert", "case"),
    [
        *((rule["alert"], CASES[rule["alert"]]) for rule in alert_rules()),
        ("BatchyardOperatorDown", ({}, "operator_leader", "1+0x20 stale", "1+0x28 stale")),
    ],
)
def test_an_alert_fires_for_its_cause_and_no_other_does(alert, case, tmp_path):
    steady, deciding, bad, good = case

    def after_half_an_hour(values, firing):
        given = HEALTHY | steady | {deciding: values}
        series = [{"series": f"batchyard_{k}", "values": v} for k, v in given.items()]
        expected = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
        check = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "exp_samples": expected}
        return {"interval": "1m", "input_series": series, "promql_expr_test": [check | {"eval_time": "30m"}]}

    tests = [after_half_an_hour(bad, [alert]), after_half_an_hour(good, [])]
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": tests}))
    promtool("test", "rules", tmp_path / "tests.yaml")
