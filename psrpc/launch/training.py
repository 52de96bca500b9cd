"""`psrpc.train`: runs a training job on a cluster of its own or on a running one."""

import contextlib
import os
import secrets
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from psrpc.errors import InvalidArgumentError
from psrpc.launch.local import MAX_PROCESSES, LocalCluster, Location
from psrpc.spec import check_count

if TYPE_CHECKING:
    from psrpc.training.inputs import Setup
    from psrpc.training.model import Data
    from psrpc.training.result import Result, Watcher

# `timeout` and terminals may send one stop twice.
_SAME_SIGNAL_S = 1.0


class _DefaultText(str):
    """With `init_from`, a default yields to the model's setting, but the same value given by the caller does not."""


class _DefaultNumber(float):
    """Likewise."""


_LINEAR, _ZERO = _DefaultText("linear"), _DefaultNumber(0)


def train(
    data: "Data",
    test: "Data" = None,
    *,
    model: str = _LINEAR,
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
    l1: float = _ZERO,
    l2: float = _ZERO,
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
    init_from: Location | None = None,
    weight: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
    delimiter: str | None = None,
    quote: str | None = None,
    skip_bad_rows: int = 0,
) -> "Result":
    """Train a model, as `psrpc train` does. Each option is that command's flag of the same name.

    `data` and `test` are each a file, folder, glob or URL, or a list of them; a pandas, Polars or Arrow
    table; or a list of dicts. `data` may also be "-", for standard input.
    Progress goes to the logger "psrpc.training".
    """
    options: dict[str, Any] = {
        name: None if value is _LINEAR or value is _ZERO else value for name, value in locals().items()
    }
    return run_training(**options)


def run_training(
    data: "Data",
    test: "Data",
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
            check_count(name, count, 1, 4096 if scheduler else MAX_PROCESSES)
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
    is_stream = isinstance(data, str | list | tuple) and list(data[:2]) == ["-"]  # "-" or ["-"].
    if is_stream:
        options = _for_stream(options, checkpoint_dir, resume)
        workers, resume = 0, False

    with contextlib.ExitStack() as stack:
        if trace is not None:
            # Late, so that a cluster starts without waiting for it.
            from psrpc.client.timeline import collect

            stack.enter_context(collect(trace, scheduler))
        address, cluster, token = scheduler, None, None
        if not address:
            workers = 2 if workers is None else workers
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
        from psrpc.training.opening import open_job
        from psrpc.training.result import Watcher
        from psrpc.training.saved import check_writable
        from psrpc.training.stream import StreamJob

        if out is not None:
            check_writable(out)
        watcher, stop = watcher or Watcher(), threading.Event()
        test = _as_files(test, bool(scheduler), stack)
        if is_stream:
            inputs = _settle_stream(test, options, stop)
            stack.enter_context(_stopping_on_signals(stop))
        else:
            inputs = Inputs.inspect(_as_files(data, bool(scheduler), stack), test, **options)
        for line in inputs.describe():
            watcher.say(line)
        if cluster:
            cluster.wait_until_ready()
        with open_job(
            inputs,
            address,
            watcher,
            workers=1 if workers is None else workers,
            shared=bool(scheduler),
            checkpoints=checkpoint_dir is not None,
            resume=resume,
            token=token,
            stop=stop,
        ) as job:
            result = job.run(download or out is not None)
            result.seconds = time.monotonic() - started
            if out is not None:
                result.save(out)
            if isinstance(job, StreamJob) and job.failure:
                if out is not None:
                    watcher.say(
                        f"The model of the first {result.examples:,} rows is saved in {os.fspath(out)}"
                    )
                raise job.failure
    return result


def _for_stream(options: dict[str, Any], checkpoint_dir: Location | None, resume: bool) -> dict[str, Any]:
    if options.get("epochs") not in (None, 1):
        raise InvalidArgumentError("standard input is read once; leave out --epochs, or train from a file")
    if options.get("validation"):
        raise InvalidArgumentError(
            "every row of standard input is scored before it is learned from; leave out --validation"
        )
    if resume and checkpoint_dir is None:
        raise InvalidArgumentError(
            "to resume a stream on a running cluster, give its checkpoint to --init-from"
        )
    if sys.stdin is None:
        raise InvalidArgumentError("standard input is closed; pipe the rows in, or name a file")
    if checkpoint_dir is None:
        return options
    from psrpc.training.model_checkpoint import CHECKPOINT
    from psrpc.training.saved import folder_at

    checkpoint = folder_at(checkpoint_dir).child(CHECKPOINT)
    if not resume:
        start = options.get("init_from") and folder_at(options["init_from"]).url
        if checkpoint.exists() and start not in (checkpoint.url, checkpoint.parent.url):
            raise InvalidArgumentError(
                f"{checkpoint.url} holds an earlier run, which this one would replace; give --resume to go on "
                "from it, or delete it, or name another --checkpoint-dir"
            )
        return options
    if not checkpoint.exists():
        raise InvalidArgumentError("there is no interrupted job to resume; leave out --resume to start one")
    return options | {"init_from": checkpoint.url, "start_flag": "--resume"}


def _settle_stream(test: "Data", options: dict[str, Any], stop: threading.Event) -> "Setup":
    """A stop that comes while the first rows are awaited ends the stream there, and those that came are trained."""
    from psrpc.data import Stream
    from psrpc.training.inputs import Setup

    stream = Stream(sys.stdin.buffer)
    try:
        return Setup.settle(stream, test, **options)
    except KeyboardInterrupt as interrupt:
        stream.kept, stream.ended = stream.kept[: stream.kept.rfind(b"\n") + 1], True
        stop.set()
        with contextlib.suppress(InvalidArgumentError):
            if stream.kept:
                return Setup.settle(stream, test, **options)
        raise interrupt


def _as_files(data: "Data", shared: bool, stack: contextlib.ExitStack) -> "Data":
    """Workers read only files. Those of a running cluster cannot see this machine's temporary folder."""
    from psrpc.data import is_frame, save_frame

    if data is None or not is_frame(data):
        return data
    parent = os.environ.get("PSRPC_DATA_DIR") or (os.curdir if shared else tempfile.gettempdir())
    try:
        folder = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="psrpc-", dir=os.path.abspath(parent))
        )
        if shared:
            os.chmod(folder, 0o755)  # The workers may run as another user.
        return save_frame(data, folder)
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot copy the data frame to {parent} ({error.strerror}); set PSRPC_DATA_DIR to a folder that "
            "the workers can read"
        ) from None


@contextlib.contextmanager
def _stopping_on_signals(stop: threading.Event) -> Iterator[None]:
    """A signal is how an endless stream ends, so the first only sets `stop`. A later one acts as usual."""
    usual: dict[int, Any] = {}
    first_at = 0.0

    def handle(number: int, _: object) -> None:
        nonlocal first_at
        if not first_at:
            first_at = time.monotonic()
            stop.set()
        elif time.monotonic() > first_at + _SAME_SIGNAL_S:
            signal.signal(number, usual[number])
            signal.raise_signal(number)

    is_main = threading.current_thread() is threading.main_thread()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if is_main and signal.getsignal(number) not in (signal.SIG_IGN, None):
            usual[number] = signal.signal(number, handle)
    try:
        yield
    finally:
        for each, handler in usual.items():
            signal.signal(each, handler)
