"""Several gateways test one candidate together, and a candidate may be in another pool."""

import itertools

import pytest

from tests.gateway.harness import running_gateway
from tests.rollouts.updates import PRIVATE, revision_of, updating, versioned
from tests.servers import eventually
from tests.stacks import model_pool, save

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("mode", ["shadow", "canary"])
def test_two_gateways_add_up_their_evidence_and_follow_the_decision(declare, tmp_path, mode):
    model = declare(**versioned())
    with running_gateway(model.redis.url, tmp_path) as second:
        gateways, numbers = (model.stack, second), itertools.count(1)

        def send():
            number = next(numbers)
            response = gateways[number % 2].ask({"n": number, "text": PRIVATE}, model.name)
            assert response.json() == {"n": number}
            return revision_of(response)

        model.update(mode, {"minRequests": 1_000_000}, **versioned(fails=5))
        assert second.info(model.name)["rollout"]["revision"] == model.new  # This reads the registry.
        for _ in range(20):
            send()
        model.wait_for_count("requests", 20)
        assert model.count("errors") == 4

        model.edit(rollout={"mode": mode, "minRequests": 20})
        eventually(lambda: model.state == "rejected")
        model.update(mode, **versioned(offset=0))
        model.load_until(lambda: model.revision == model.new, send)
        assert {send(), send()} == {model.new}
        assert "never retrieved" not in second.log() and PRIVATE not in second.log()


def test_a_model_moves_between_pools_in_either_mode_unless_its_candidate_fails(tmp_path):
    save(tmp_path / "other.yaml", model_pool("other"))
    with updating(tmp_path) as declare:
        model = declare(**versioned())
        model.update("canary", pool="other", **versioned(fails=2))
        assert "model_error" in model.load_until_rejected()[0]
        for mode, pool in [("canary", "other"), ("shadow", "shared")]:
            model.update(mode, pool=pool, **versioned(offset=0))
            model.load_until(lambda: model.revision == model.new)
            assert (model.echo(), model.stack.info(model.name)["pool"]) == (model.new, pool)
