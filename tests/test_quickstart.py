"""Runs the commands of the README and the laptop's quick start. tests/e2e runs the cluster's quick start."""

import json

import pytest

from tests import manual
from tests.reader import STAND_INS, commands, reading_on_a_laptop
from tests.servers import free_port, is_listening

README, ON_A_CLUSTER = manual.page("README.md"), manual.page("README.md", "On a cluster")
LAPTOP, CLUSTER = manual.page("docs/quickstart.md"), manual.page("docs/quickstart-cluster.md")


@pytest.fixture
def reader(tmp_path):
    port = free_port()
    with reading_on_a_laptop(tmp_path, port) as reader:
        yield reader
    assert not is_listening(port)


def test_the_readme_leads_to_a_vector(reader):
    reader.follow(README.replace(ON_A_CLUSTER, ""))
    vector, _ = json.JSONDecoder().raw_decode(reader.typing.screen())
    assert len(vector) == 384


def test_the_quick_start_leads_to_a_model_of_ones_own(reader):
    reader.follow(LAPTOP)
    assert "scale: the update has taken over" in reader.serving.screen()


def test_the_readmes_commands_for_a_cluster_are_among_those_that_the_cluster_tests_run():
    rest = iter(commands(CLUSTER))
    assert [each for each in commands(ON_A_CLUSTER) if each not in rest] == []


def test_each_stand_in_is_for_a_command_that_a_page_has():
    assert STAND_INS.keys() <= set(commands(README + LAPTOP + CLUSTER))


@pytest.mark.parametrize(
    ("page", "fault"),
    [
        ("```sh\ncat examples/dog.jpg | wc -c\n```", "dog.jpg"),
        ("```sh\necho 1 2\n```\n```text\n1 … 3\n```", "expected"),
        ("```bash\ntrue\n```", "no test would check"),
    ],
    ids=["a missing file", "other output", "another language"],
)
def test_a_page_that_would_fail_its_reader_fails_its_test(reader, page, fault):
    with pytest.raises(AssertionError, match=fault):
        reader.follow(page)
