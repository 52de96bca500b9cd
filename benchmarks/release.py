"""The released psrpc, exported from git so that jobs can import it."""

import subprocess
import tempfile
from pathlib import Path

from benchmarks.environments import ROOT, SCRATCH

COMMIT = "5e63941"
TIMEOUT_S = 120


def versions(commit: str = COMMIT) -> tuple[dict[str, Path], str]:
    """Return the tree of each version that can run here, and a sentence on why the release cannot."""
    tree = SCRATCH / f"release-{commit}"
    try:
        if not tree.exists():
            _export(commit, tree)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = error.stderr.decode().strip() if isinstance(error, subprocess.CalledProcessError) else error
        return {"present": ROOT}, f"The release was skipped: commit {commit} cannot be exported ({reason})."
    return {"present": ROOT, "release": tree}, ""


def _export(commit: str, tree: Path) -> None:
    options = {"check": True, "capture_output": True, "timeout": TIMEOUT_S}
    archive = subprocess.run(["git", "archive", commit, "psrpc", ":!psrpc/bench"], cwd=ROOT, **options)
    SCRATCH.mkdir(exist_ok=True)
    # The tree gets its name last, so that an interrupted export is never used.
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        (unfinished := Path(folder, "tree")).mkdir()
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=unfinished, **options)
        # Both versions must take the very same steps.
        (unfinished / "psrpc" / "bench").symlink_to("../../../psrpc/bench")
        unfinished.rename(tree)
