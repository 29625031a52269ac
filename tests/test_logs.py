import pytest

from batchyard.errors import BrokerUnavailable
from batchyard.logs import Trouble


def test_a_lasting_failure_is_logged_once_and_so_is_its_end(caplog):
    caplog.set_level("INFO")
    trouble = Trouble("reading")
    for fails in (False, True, True, False, False):
        with trouble:
            if fails:
                raise BrokerUnavailable("Redis is away")
    assert caplog.messages == ["reading: Redis is away", "reading works again"]


def test_a_request_to_stop_is_not_swallowed():
    with pytest.raises(KeyboardInterrupt), Trouble("reading"):
        raise KeyboardInterrupt
