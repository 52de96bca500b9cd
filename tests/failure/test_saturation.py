import contextlib
import time

import pytest

import psrpc
from psrpc.chaos.load import Load
from tests.failure.tools import healed, python, status

SPINNERS = 4
SECONDS = 25
SPIN = f"import time\nend = time.monotonic() + {SECONDS + 2}\nwhile time.monotonic() < end: pass"


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_nothing_healthy_is_declared_dead_on_saturated_cores(tmp_path):
    """Any change of a server's state, or the end of a session, raises the view's version."""
    with (
        psrpc.LocalCluster(servers=3, replicas=2, state_dir=tmp_path) as cluster,
        Load(cluster.address, rest_s=0) as load,
    ):
        before = healed(cluster).view
        with contextlib.ExitStack() as spinners:
            for _ in range(SPINNERS):
                spinners.enter_context(python("-c", SPIN))
            time.sleep(SECONDS)
            print(f"\nlongest pause {load.longest_pause_s():.2f} s")
            assert status(cluster).view == before
        load.finish()
