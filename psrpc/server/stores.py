"""Where a server's flags say to keep its rows, and on how many cores."""

import logging
import os
import sys

from psrpc.errors import InvalidArgumentError
from psrpc.store.disk import spill
from psrpc.store.disk.files import Files
from psrpc.store.disk.jobs import Jobs
from psrpc.store.tables import Tables
from psrpc.store.threads import Team

log = logging.getLogger(__name__)


def open_stores(
    max_memory_bytes: int, spill_dir: str | None, max_disk_bytes: int, threads: int = 1
) -> Tables:
    log.info("loading kernels, or compiling them if this is a first start")
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or threads
    if threads > cores:
        log.warning(
            "--threads is %d, but this server may use only %d cores, so it takes those", threads, cores
        )
        threads = cores
    team = Team(threads) if threads > 1 else None
    if not spill_dir:
        if max_disk_bytes:
            raise InvalidArgumentError("--max-disk limits the files under --spill-dir; give that too")
        return Tables(team=team)
    if max_memory_bytes < 8 * 2**20:
        raise InvalidArgumentError("--spill-dir takes the rows past --max-memory; give one of at least 8MiB")
    files = Files(spill_dir)
    if not files.is_direct:
        log.warning("%s cannot bypass the page cache, which --max-memory does not count", spill_dir)
    if not files.is_queued:
        log.info("the system offers no asynchronous I/O, so threads read %s", spill_dir)
    spill.prepare()
    return spill.SpillingTables(files, Jobs(), max_memory_bytes, max_disk_bytes, team)
