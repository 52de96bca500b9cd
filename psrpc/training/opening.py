"""Gives a job its place on a cluster: finds or claims its tables, and clears them away afterwards."""

import contextlib
import threading
from collections.abc import Iterator

from psrpc.client.blocking import Client, connect
from psrpc.errors import DeadlineError, Error, InvalidArgumentError, UnavailableError
from psrpc.training.inputs import Inputs, Setup
from psrpc.training.job import Job
from psrpc.training.journal import Journal, job_names
from psrpc.training.model_checkpoint import CHECKPOINT
from psrpc.training.passes import Passes
from psrpc.training.result import Watcher
from psrpc.training.stream import StreamJob
from psrpc.transport.security import Security

_QUIET_S = 2.0
_START_S = 60.0
# Nobody will bring a job's own cluster another worker, or restart its scheduler.
_OWN_WAIT_S = 5.0


@contextlib.contextmanager
def open_job(
    inputs: Setup,
    address: str,
    watcher: Watcher,
    *,
    workers: int,
    shared: bool,
    checkpoints: bool,
    resume: bool,
    token: str | None,
    stop: threading.Event,
) -> Iterator[Job | StreamJob]:
    """A job that is ready to run. A `shared` cluster outlives it. With `checkpoints`, it saves its own.

    `stop` ends a stream.
    """
    passes = Passes(address, Security.from_environment(token), _START_S if shared else _OWN_WAIT_S)
    with contextlib.closing(passes):
        try:
            present = len(passes.status(_QUIET_S).workers)
        except UnavailableError:
            if shared:
                watcher.say(f"Waiting up to {_START_S:g} s for the scheduler at {address}")
            present = len(passes.status(_START_S).workers)
        if shared and present < workers:
            watcher.say(f"Waiting up to {_START_S:g} s for workers: {present} of {workers} have joined")
        if workers:
            passes.wait_for_workers(workers, _START_S)
        if resume and checkpoints:
            passes.restore(CHECKPOINT)
        with connect(address, workers=0, token=token) as ps:
            fingerprint = inputs.fingerprint if isinstance(inputs, Inputs) else 0
            journal = (_find if resume else _claim)(ps, passes, fingerprint)
            if resume:
                watcher.say(f"Resuming {journal.job}")
            try:
                if isinstance(inputs, Inputs):
                    yield Job(inputs, ps, journal, passes, watcher, checkpoints)
                else:
                    yield StreamJob(
                        inputs, ps, journal.job, watcher, stop, shared=shared, checkpoints=checkpoints
                    )
            except BaseException as error:
                if shared and journal.entries:
                    watcher.say(f"The tables of {journal.job} stay on the cluster; add --resume to continue")
                elif shared and not isinstance(error, UnavailableError | DeadlineError):
                    with contextlib.suppress(Error):
                        _drop(ps, passes, journal.job)
                raise
            if shared:
                _drop(ps, passes, journal.job)


def _claim(ps: Client, passes: Passes, fingerprint: int) -> Journal:
    # A table's name seeds its random start, so the lowest free number is what makes a run repeatable.
    taken = {name.partition("/")[0] for name in passes.tables()}
    for number in range(1, len(taken) + 100):
        if (job := f"job-{number}") not in taken and (journal := Journal.claim(ps, job, fingerprint)):
            return journal
    raise InvalidArgumentError("too many jobs are starting on this cluster at once; try again")


def _find(ps: Client, passes: Passes, fingerprint: int) -> Journal:
    journals = [Journal(ps, job) for job in job_names(passes.tables())]
    if not journals:
        raise InvalidArgumentError("there is no interrupted job to resume; leave out --resume to start one")
    if not (journals := [journal for journal in journals if journal.fingerprint == fingerprint]):
        raise InvalidArgumentError(
            "the interrupted job had other files or settings; give the same ones, or leave out --resume"
        )
    running = {job for worker in passes.status().workers for job in worker.jobs}
    if not (idle := [journal for journal in journals if journal.job not in running]):
        raise InvalidArgumentError(f"{journals[0].job} is still running; stop it before resuming it")
    return max(idle, key=lambda journal: journal.entries)


def _drop(ps: Client, passes: Passes, job: str) -> None:
    # The journal goes first: it must never describe weights that are gone.
    for name in sorted(passes.tables(), key=lambda name: not job_names([name])):
        if name.startswith(f"{job}/"):
            ps.drop_table(name)
