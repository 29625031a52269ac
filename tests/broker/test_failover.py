"""What a client does when the server behind its address is unusable, busy, silent or replaced."""

import asyncio
import time
from contextlib import ExitStack
from functools import partial

import pytest
import redis

from batchyard.broker import connection_group, control_client, encoding, failover, gateway_client
from batchyard.broker.control_client import ControlClient
from batchyard.broker.failover import FailoverDetector
from batchyard.broker.gateway_client import GatewayClient
from batchyard.broker.server_info import ServerInfo
from batchyard.broker.stage_client import StageClient
from batchyard.broker.supervisor_client import SupervisorClient
from batchyard.errors import BrokerUnavailable
from batchyard.messages import Stage
from benchmarks.faults.proxy import FailoverProxy
from tests.roles import frozen
from tests.servers import eventually, free_port, running_redis
from tests.stacks import probe, served

DROPPED = "closed by server"
"""The error of a read whose connection was dropped, as opposed to one that timed out."""


@pytest.fixture
def exits():
    with ExitStack() as exits:
        yield exits


def start_redis(exits, *options):
    """Start a server, and return a client of it that has the attributes `port` and `url`."""
    url = exits.enter_context(running_redis(*options, port=(port := free_port())))
    client = exits.enter_context(redis.Redis.from_url(url))
    client.port, client.url = port, url
    return client


@pytest.fixture
def old(exits):
    return start_redis(exits)


@pytest.fixture
def proxy(exits, old):
    return exits.enter_context(FailoverProxy(old.port))


@pytest.fixture
def stage(proxy):
    return StageClient(proxy.url, None, "pool", Stage.INFER, "here", "process")


@pytest.fixture
def watch(exits, old, monkeypatch):
    """Return a function that starts a client's detector, and waits until it has probed."""
    monkeypatch.setattr(failover, "PROBE_SECONDS", 0.1)

    def watch(client):
        (detector := FailoverDetector(client.connections)).start()
        exits.callback(detector.stop)
        eventually(lambda: old.info("commandstats").get("cmdstat_del", {}).get("calls", 0) >= 3)

    return watch


def blocked(callers, server, read):
    """Start a blocking read on another thread, and return its future once Redis has it."""
    future = callers.submit(read)
    eventually(lambda: server.info("clients")["blocked_clients"])
    return future


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--cluster-enabled", "yes"], "it runs in cluster mode"),
        (["--cluster-enabled", "yes", "--rename-command", "INFO", ""], "it runs in cluster mode"),
        (["--replicaof", "127.0.0.1", "{unused}"], "it is a read-only replica"),
        (["--min-replicas-to-write", "1"], "it refuses writes: NOREPLICAS"),
    ],
    ids=["cluster", "cluster without INFO", "replica", "too few replicas"],
)
def test_every_client_names_why_a_server_cannot_be_used(exits, run, tmp_path, options, cause):
    options = [each.format(unused=free_port()) for each in options]
    url = start_redis(exits, "--dir", tmp_path, "--cluster-port", free_port(), *options).url
    for call in (
        lambda: ControlClient(url).publish([]),
        lambda: run(GatewayClient(url, None).registry_version()),
        StageClient(url, None, "pool", Stage.INFER, "here", "process").read_registry,
        SupervisorClient(url, None, "pool", Stage.INFER).ping,
    ):
        with pytest.raises(BrokerUnavailable, match=f"^Redis cannot be used: {cause}"):
            call()


def test_only_a_version_that_is_known_to_be_too_old_is_refused():
    def problem(version):
        return ServerInfo.from_info(f"# Server\r\nredis_version:{version}\r\nrun_id:1\r\n".encode()).problem

    assert problem("6.2.6") == "it is version 6.2.6, and Batchyard needs 7 or newer"
    assert [problem(each) for each in ("7.0.0", "10.1", "unstable", "")] == [None] * 4
    assert "6.2.6" in ServerInfo.from_hello([b"server", b"redis", b"version", b"6.2.6"]).problem


def test_a_server_that_may_evict_is_used_with_one_warning_even_without_config(exits, caplog, monkeypatch):
    monkeypatch.setattr(connection_group, "RECHECK_SECONDS", 0)
    server = start_redis(exits, "--maxmemory-policy", "volatile-lru", "--rename-command", "CONFIG", "")
    (control := ControlClient(server.url)).publish([])
    assert control.pool_snapshot("pool").is_empty
    (warning,) = [each.message for each in caplog.records if each.levelname == "WARNING"]
    assert "maxmemory-policy is volatile-lru" in warning


def test_a_user_who_may_not_run_info_is_served(old):
    old.execute_command("ACL SETUSER plain on >secret ~* +@all -@dangerous")
    ControlClient(old.url.replace("//", "//plain:secret@")).publish([])
    assert old.exists("batchyard:registry")


def test_readonly_on_one_connection_drops_the_others(exits, old, proxy, stage):
    stage.read_registry()
    (other := stage.connections.client()).ping()
    proxy.target = (new := start_redis(exits)).port
    old.replicaof("127.0.0.1", free_port())
    with pytest.raises(BrokerUnavailable, match="read only replica"):
        stage.notify()
    assert other.info()["run_id"] == new.info()["run_id"]


def test_a_read_that_is_unblocked_by_a_demotion_drops_the_others(exits, old, proxy, stage, callers):
    (other := stage.connections.client()).ping()
    waiting = blocked(callers, old, stage.wait_for_wakeup)
    proxy.target = (new := start_redis(exits)).port
    old.replicaof("127.0.0.1", free_port())
    with pytest.raises(BrokerUnavailable, match="UNBLOCKED"):
        waiting.result()
    assert other.info()["run_id"] == new.info()["run_id"]


def test_a_new_connection_to_another_server_drops_the_old_ones(exits, old, proxy, stage, callers):
    waiting = blocked(callers, old, stage.wait_for_wakeup)
    proxy.target = start_redis(exits).port
    stage.notify()
    with pytest.raises(BrokerUnavailable, match=DROPPED):
        waiting.result()
    assert stage.wait_for_wakeup()


def test_the_detector_finds_that_the_address_has_moved(exits, old, proxy, stage, callers, watch, monkeypatch):
    monkeypatch.setattr(failover, "RECHECK_SECONDS", 0.2)
    watch(stage)
    waiting = blocked(callers, old, lambda: stage.wait_for_wakeup(25))
    proxy.target = start_redis(exits).port
    with pytest.raises(BrokerUnavailable, match=DROPPED):
        waiting.result()


def test_silent_connections_are_dropped_in_an_event_loop_too(old, proxy, callers, watch):
    watch(gateway := GatewayClient(proxy.url, None))

    async def read():
        with pytest.raises(BrokerUnavailable, match=DROPPED):
            await gateway.pop_replies()
        await gateway.cancel(["item"])
        await gateway.close()

    waiting = blocked(callers, old, lambda: asyncio.run(read()))
    proxy.silence()
    waiting.result()


def test_an_event_loop_that_lags_can_still_open_a_connection(proxy, watch, run, monkeypatch):
    # The handshake takes about twenty turns of the loop, which is as long as a quick read may take.
    monkeypatch.setattr(gateway_client, "QUICK_READ_SECONDS", 30)
    watch(gateway := GatewayClient(proxy.url, None))

    async def call():
        reading = asyncio.ensure_future(gateway.registry_version())
        while not reading.done():
            await asyncio.sleep(0)
            time.sleep(0.15)
        await gateway.close()
        return reading.result()

    assert not run(call())


def test_a_reply_that_a_stalled_event_loop_has_not_read_is_not_silence(old, proxy, watch, run, monkeypatch):
    monkeypatch.setattr(failover, "LONE_SILENCE_SECONDS", 1)
    watch(gateway := GatewayClient(proxy.url, None))
    monkeypatch.setattr(gateway.connections, "drop", partial((drops := []).append, "all"))

    async def call():
        await gateway.cancel(["item"])
        # A quick reply could be read in the same turn of the loop in which it is first awaited.
        with frozen(old.info()["process_id"]):
            cancelling = asyncio.ensure_future(gateway.cancel(["item"]))
            while not gateway.connections.awaited:
                assert not cancelling.done()
                await asyncio.sleep(0)
        for _ in range(2):  # The command is written, and its reply arrives unread.
            time.sleep(2)
            await asyncio.sleep(0)
        await cancelling
        await gateway.close()

    run(call())
    assert drops == []


def test_a_primary_that_begins_to_refuse_writes_is_named_even_to_a_reader(old, stage, callers, watch):
    watch(stage)
    waiting = blocked(callers, old, lambda: stage.wait_for_wakeup(25))
    old.config_set("min-replicas-to-write", 1)
    with pytest.raises(BrokerUnavailable, match=DROPPED):
        waiting.result()
    with pytest.raises(BrokerUnavailable, match="NOREPLICAS"):
        stage.read_registry()


def test_one_silent_connection_is_found_while_the_others_work(proxy, stage, watch, monkeypatch):
    monkeypatch.setattr(failover, "LONE_SILENCE_SECONDS", 1.5)
    watch(stage)
    stage.read_registry()
    assert proxy.silence(last_sent=b"HMGET") == 1
    with pytest.raises(BrokerUnavailable, match=DROPPED):
        stage.read_registry()
    assert stage.read_registry() is None


def test_a_connection_that_is_accepted_and_never_served_is_given_up(old, proxy, stage, watch, monkeypatch):
    monkeypatch.setattr(failover, "RECHECK_SECONDS", 600)
    watch(stage)
    proxy.target = None
    with pytest.raises(BrokerUnavailable, match=DROPPED):
        stage.read_registry()


def test_a_frozen_redis_keeps_its_connections(old, stage, callers, watch, monkeypatch):
    monkeypatch.setattr(failover, "LONE_SILENCE_SECONDS", 2)
    watch(stage)
    waiting = blocked(callers, old, lambda: stage.wait_for_wakeup(25))
    stage.read_registry()
    with frozen(old.info()["process_id"]):
        overdue = callers.submit(stage.wait_for_wakeup, 0.5)
        opening = callers.submit(stage.connections.client().ping)
        time.sleep(failover.OVERDUE_SECONDS + failover.CONNECT_SECONDS + failover.GRACE_SECONDS + 0.5)
    assert (opening.result(), overdue.result()) == (True, False)
    stage.notify()
    assert waiting.result()


def test_neither_a_slow_transfer_nor_a_blocking_read_is_silence(old, proxy, stage, watch, monkeypatch):
    monkeypatch.setattr(failover, "LONE_SILENCE_SECONDS", 1.5)
    old.set("batchyard:files:large", encoding.encode(files := {"file": bytes(2**22)}))
    watch(stage)
    proxy.pause = 0.04
    assert stage.read_files("large") == files
    assert not stage.wait_for_wakeup(2.5)


def test_the_control_client_follows_the_address_although_the_old_server_answers(exits, proxy, monkeypatch):
    monkeypatch.setattr(connection_group, "RECHECK_SECONDS", 0.2)
    (control := ControlClient(proxy.url)).publish([])
    proxy.target = (new := start_redis(exits)).port
    eventually(lambda: control.publish([]) or new.exists("batchyard:registry"), 20)


def test_the_control_client_drops_all_its_connections_after_one_was_silent(old, proxy, monkeypatch):
    monkeypatch.setattr(control_client, "READ_SECONDS", 1)
    monkeypatch.setattr(connection_group, "RECHECK_SECONDS", 600)
    (control := ControlClient(proxy.url)).publish([])
    proxy.silence()
    with pytest.raises(BrokerUnavailable, match="Timeout"):
        control.pool_snapshot("pool")
    control.publish([served(probe())])
    assert b"probe" in old.hget("batchyard:registry", "models")


def test_a_gateway_replaces_an_older_registry_but_accepts_a_return_to_old_contents(broker):
    model, server = served(probe()), broker.redis()
    stale = server.dump("batchyard:registry")
    broker.control.publish([model])
    current = broker.run(broker.gateway.read_registry())
    server.restore("batchyard:registry", 0, stale, replace=True)
    assert broker.run(broker.gateway.read_registry()) is None
    broker.run(broker.gateway.restore_registry())
    assert broker.run(broker.gateway.read_registry()) == current
    broker.control.publish([])
    assert broker.run(broker.gateway.read_registry()).models == []


def test_a_registry_is_newer_than_the_last_even_if_the_clock_is_behind(broker):
    broker.redis().hincrby("batchyard:registry", "published", 3600 * 10**6)
    broker.run(broker.gateway.read_registry())
    broker.control.publish([model := served(probe())])
    assert broker.run(broker.gateway.read_registry()).models == [model]


def test_a_registry_that_release_0_1_0_wrote_to_an_empty_redis_is_not_replaced(broker):
    broker.control.publish([model := served(probe())])
    broker.redis().hdel("batchyard:registry", "published")
    broker.run(broker.gateway.restore_registry())
    assert broker.run(broker.gateway.read_registry()).models == [model]
