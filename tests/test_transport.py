"""How tensors travel between stages, through shared memory or through Redis."""

import resource
import shutil
import signal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from batchyard.errors import ItemLost
from batchyard.messages import ANY_DOMAIN, Stage
from batchyard.tensors.arrays import PackedTensors
from batchyard.tensors.shm import ShmFolder
from batchyard.tensors.transport import ShmBudget, TensorTransport

LARGE = {"x": np.arange(10_000)}
TENSORS = arrays.arrays(
    arrays.integer_dtypes()
    | arrays.floating_dtypes()
    | arrays.boolean_dtypes()
    | arrays.byte_string_dtypes(),
    arrays.array_shapes(min_dims=0, min_side=0, max_side=12),
)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return TensorTransport(ShmFolder(tmp_path_factory.mktemp("shm")))


@pytest.fixture
def transport(tmp_path):
    return TensorTransport(ShmFolder(tmp_path))


@given(st.dictionaries(st.text(max_size=3), TENSORS.map(np.transpose), max_size=3), st.booleans())
def test_any_tensors_arrive_as_they_were_sent(shared, tensors, has_local_receiver):
    ref, _ = shared.send("item", Stage.INFER, PackedTensors(tensors), ShmBudget(has_local_receiver * 10**9))
    (received,) = shared.receive("item", Stage.INFER, ref)
    assert received.keys() == tensors.keys()
    for name, array in received.items():
        np.testing.assert_array_equal(array, tensors[name], strict=True)
        assert not array.flags.writeable


def test_a_file_is_opened_once_and_its_tensors_outlive_it(transport, tmp_path):
    ref, shm_domain = transport.send("item", Stage.INFER, PackedTensors(LARGE), ShmBudget(10**9))
    assert (ref.data, shm_domain) == (None, ShmFolder(tmp_path).id)
    (received,) = transport.receive("item", Stage.INFER, ref)
    assert list(tmp_path.glob("*.tensors")) == []
    assert received["x"].sum() == LARGE["x"].sum()
    with pytest.raises(ItemLost, match="deleted from shared memory"):
        transport.receive("item", Stage.INFER, ref)


def test_tensors_that_the_folder_has_no_room_for_go_through_redis(transport, tmp_path):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        ref, shm_domain = transport.send("item", Stage.INFER, PackedTensors(LARGE), ShmBudget(10**9))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert shm_domain == ANY_DOMAIN
    assert list(tmp_path.glob("*.tensors")) == []
    np.testing.assert_array_equal(transport.receive("item", Stage.INFER, ref)[0]["x"], LARGE["x"])


def test_tensors_past_the_budget_go_through_redis(transport):
    budget = ShmBudget(2 * LARGE["x"].nbytes)
    domains = [transport.send(item, Stage.INFER, PackedTensors(LARGE), budget)[1] for item in "abc"]
    assert domains == [transport.shm_domain, transport.shm_domain, ANY_DOMAIN]


def test_the_sweep_takes_only_the_files_of_finished_items(transport, tmp_path):
    for item in ("ended", "live"):
        transport.send(item, Stage.INFER, PackedTensors(LARGE), ShmBudget(10**9))
    transport.sweep(lambda items: set(items) - {"live"})
    assert [file.name for file in tmp_path.glob("*.tensors")] == ["live.infer.tensors"]


def test_an_id_is_never_taken_for_a_path(transport):
    with pytest.raises(ValueError, match="not the name of a tensor file"):
        transport.discard("../item", Stage.INFER)


@pytest.mark.parametrize("size", [0, 4096])
def test_a_file_that_was_truncated_is_a_loss_and_no_bus_error(transport, tmp_path, size):
    ref, _ = transport.send("item", Stage.INFER, PackedTensors(LARGE), ShmBudget(10**9))
    (tmp_path / "item.infer.tensors").write_bytes(bytes(size))
    with pytest.raises(ItemLost):
        transport.receive("item", Stage.INFER, ref)


def test_a_folder_that_was_deleted_is_made_again_under_one_id(tmp_path):
    first, second = (TensorTransport(ShmFolder(tmp_path / "shm")) for _ in range(2))
    before = first.shm_domain
    shutil.rmtree(tmp_path / "shm")
    assert first.send("item", Stage.INFER, PackedTensors(LARGE), ShmBudget(10**9))[1] == ANY_DOMAIN
    second.ensure_folder()
    assert (
        first.send("item", Stage.INFER, PackedTensors(LARGE), ShmBudget(10**9))[1]
        == second.shm_domain
        == before
    )

    shutil.rmtree(tmp_path / "shm")
    newcomer = TensorTransport(ShmFolder(tmp_path / "shm"))
    first.ensure_folder()
    assert first.shm_domain == newcomer.shm_domain != before
