import pytest

from tests.compatibility.release import Release


@pytest.fixture(scope="module", params=Release.all(), ids=lambda release: release.version)
def release(request):
    return request.param
