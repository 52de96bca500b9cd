from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.checkpoint.gated import Gates


@pytest.fixture(scope="module")
def gates(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield Gates(tmp_path_factory.mktemp("gates"), monkeypatch)


@pytest.fixture
def background():
    pool = ThreadPoolExecutor(4)
    yield pool.submit
    pool.shutdown(wait=False)
