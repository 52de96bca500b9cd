import subprocess
import sys
from pathlib import Path

from tests.docs import surface


def test_the_public_surface_is_the_pinned_one():
    """A line may be added. None may go or change, except to gain an optional argument."""
    assert list(surface.lines()) == Path(__file__).with_name("surface.txt").read_text().splitlines()


def test_importing_psrpc_loads_nothing_heavy():
    code = "import sys, psrpc; print(*{'torch', 'numba', 'pyarrow', 'grpc'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
