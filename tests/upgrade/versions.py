"""The two versions of psrpc, and how to start a process of each."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

COMMIT = "5e63941"
RELEASED, PRESENT = "released", "present"
ROOT = Path(__file__).resolve().parents[2]
# The export is kept between runs, and with it the kernels that the release has compiled.
TREES = {RELEASED: ROOT / "build" / f"release-{COMMIT}", PRESENT: ROOT}


def export_release():
    """Return why the release cannot be had, or None."""
    if (tree := TREES[RELEASED]).exists():
        return None
    try:
        archive = subprocess.run(["git", "archive", COMMIT, "psrpc"], cwd=ROOT, capture_output=True)
    except FileNotFoundError:
        return f"git is needed to export the released commit {COMMIT}"
    if archive.returncode:
        reason = archive.stderr.decode().strip()
        return f"the released commit {COMMIT} is not in this clone ({reason}); try `git fetch --unshallow`"
    tree.parent.mkdir(exist_ok=True)
    # The tree gets its name last, so that an interrupted export is never used.
    with tempfile.TemporaryDirectory(dir=tree.parent) as folder:
        (unfinished := Path(folder, "tree")).mkdir()
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=unfinished, check=True)
        unfinished.rename(tree)
    return None


def start(version, module, *arguments, **options):
    command = [sys.executable, "-P", Path(__file__).with_name("run_module.py"), TREES[version], module]
    environment = os.environ | {
        "OPENBLAS_NUM_THREADS": "1",
        "PSRPC_LOG_LEVEL": "warning",
        "PSRPC_PARENT_PID": str(os.getpid()),
        # A process that a busy machine starves is not dead. A killed one is still noticed at once.
        "PS_HEARTBEAT_TIMEOUT": "30",
    }
    return subprocess.Popen([*command, *arguments], env=environment, **options)
