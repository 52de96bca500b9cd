import pytest

from tests.upgrade.remote import Remote
from tests.upgrade.versions import PRESENT, RELEASED, export_release


@pytest.fixture(scope="session", autouse=True)
def release():
    if reason := export_release():
        pytest.skip(reason)


@pytest.fixture(scope="module")
def clients():
    with Remote(RELEASED) as released, Remote(PRESENT) as present:
        yield {RELEASED: released, PRESENT: present}
