"""`psrpc.train`: runs a training job on a cluster of its own or on a running one."""

import contextlib
import os
import secrets
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from psrpc.errors import InvalidArgumentError
from psrpc.launch.local import LocalCluster
from psrpc.spec import check_count

if TYPE_CHECKING:
    from psrpc.training.model import Paths
    from psrpc.training.result import Result, Watcher

Location = str | os.PathLike[str]
_MOST_LOCAL_PROCESSES = 256


def train(
    data: "Paths",
    test: "Paths | None" = None,
    *,
    model: str = "linear",
    label: str | None = None,
    task: str | None = None,
    categorical: Sequence[str] = (),
    numeric: Sequence[str] = (),
    ignore: Sequence[str] = (),
    positive: str | None = None,
    classes: Sequence[str] = (),
    format: str | None = None,
    epochs: int | None = None,
    validation: float | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    l1: float = 0.0,
    l2: float = 0.0,
    rank: int | None = None,
    factor_lr: float | None = None,
    factor_l2: float | None = None,
    seed: int = 0,
    consistency: str = "async",
    max_staleness: int | None = None,
    servers: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    checkpoint_dir: Location | None = None,
    resume: bool = False,
    out: Location | None = None,
    trace: Location | None = None,
) -> "Result":
    """Train a model, as `psrpc train` does. Each option is that command's flag of the same name.

    `data` and `test` are each a file, folder or glob, or a list of them.
    Progress goes to the logger "psrpc.training".
    """
    return run_training(**locals())


def run_training(
    data: "Paths",
    test: "Paths | None",
    *,
    servers: int | None,
    workers: int | None,
    scheduler: str | None,
    checkpoint_dir: Location | None,
    resume: bool,
    out: Location | None,
    trace: Location | None = None,
    watcher: "Watcher | None" = None,
    download: bool = True,
    **options: Any,
) -> "Result":
    """`train`, with a watcher. Without `download` or `out` the model, which may be vast, is not fetched."""
    started = time.monotonic()
    for name, count in (("servers", servers), ("workers", workers)):
        if count is not None:
            check_count(name, count, 1, 4096 if scheduler else _MOST_LOCAL_PROCESSES)
    if scheduler and checkpoint_dir:
        raise InvalidArgumentError(
            "--checkpoint-dir is for a job with its own cluster; with --scheduler, give it to the scheduler"
        )
    if resume and not (scheduler or checkpoint_dir):
        raise InvalidArgumentError(
            "--resume needs the interrupted job's --checkpoint-dir, or its --scheduler"
        )
    if out == "":
        raise InvalidArgumentError("--out is empty; name a folder, or . for this one")
    if out is not None:
        _check_writable(Path(out))

    with contextlib.ExitStack() as stack:
        if trace is not None:
            from psrpc.client.timeline import (
                collect,  # Late, so that a cluster starts without waiting for it.
            )

            stack.enter_context(collect(trace, scheduler))
        address, cluster, token = scheduler, None, None
        if not address:
            workers = workers or 2
            if not (os.environ.get("PSRPC_TOKEN") or os.environ.get("PSRPC_TOKEN_FILE")):
                token = secrets.token_urlsafe(32)  # Or other users could have its workers read any file.
            # As a flag, since the job saves its own checkpoints, and needs no last one.
            flags = [] if checkpoint_dir is None else [f"--checkpoint-dir={os.fspath(checkpoint_dir)}"]
            cluster = LocalCluster(
                servers or 2, workers=workers, wait=False, scheduler_args=flags, token=token
            )
            address = stack.enter_context(cluster).address

        # Loading these and sampling the files overlap with the cluster's start.
        from psrpc.training.inputs import Inputs
        from psrpc.training.leader import lead
        from psrpc.training.result import Watcher

        watcher = watcher or Watcher()
        inputs = Inputs.inspect(data, test, **options)
        for line in inputs.describe():
            watcher.say(line)
        if cluster:
            cluster.wait_until_ready()
        with lead(
            inputs,
            address,
            watcher,
            workers=workers or 1,
            shared=bool(scheduler),
            checkpoints=checkpoint_dir is not None,
            resume=resume,
            token=token,
        ) as job:
            result = job.run(download or out is not None)
            result.seconds = time.monotonic() - started
            if out is not None:
                result.save(Path(out))
    return result


def _check_writable(folder: Path) -> None:
    """A folder that cannot hold the model should not be found out after hours of training."""
    try:
        nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot write the model to {folder} ({error.strerror}); give --out a folder that can be written"
        ) from None
