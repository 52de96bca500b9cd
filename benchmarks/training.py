"""One pass of `psrpc train` over generated Criteo-shaped text, beside Vowpal Wabbit; and a worker's memory."""

import compileall
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.environments import ROOT, peer_python

ROWS = 5_000_000
TEST_ROWS = 200_000
_BLOCK_ROWS = 100_000
_RUN_TIMEOUT_S = 900
# Like Criteo's: 13 heavy-tailed counts, then 26 categories with from a few values to millions.
_COUNTS = 13
_SIZES = np.geomspace(4, 10**7, 26).astype(int)
# 2**24 weights, since its default of 2**18 would cost it log-loss through collisions.
_VW_OPTIONS = ["--loss_function", "logistic", "-b", "24", "--quiet"]


@dataclass(frozen=True)
class Files:
    """The same rows in each tool's own text format."""

    tsv: Path
    vw: Path


def _block(rows: int, random: np.random.Generator) -> tuple[np.ndarray, list[pa.Array], list[pa.Array]]:
    """Clicks, then each column's cells for TSV and for Vowpal Wabbit. A null is an empty cell."""
    truth = np.random.default_rng(0)
    logits = np.full(rows, -1.4)
    tsv, vw = [], []
    for column in range(_COUNTS):
        counts = random.lognormal(column % 4, 1.5, rows).astype(np.int64)
        empty = random.random(rows) < 0.2
        logs = np.log1p(counts)
        logits += truth.normal(0, 0.15) * np.where(empty, 0, logs - logs.mean())
        tsv.append(pa.array(counts, mask=empty).cast(pa.string()))
        # It is given logarithms, as its users would, and the time to take them is not counted.
        text = pa.array(logs.round(2), mask=empty | (counts == 0)).cast(pa.string())
        vw.append(pc.binary_join_element_wise(f"i{column}", text, ":"))
    for column, size in enumerate(_SIZES):
        ranks = ((1 + random.random(rows) * (size**-0.2 - 1)) ** -5).astype(np.uint64)  # Zipf, exponent 1.2.
        codes = (ranks + np.uint64(column << 32)) * np.uint64(0x9E3779B97F4A7C15)
        codes = ((codes ^ (codes >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)) >> np.uint64(32)
        empty = random.random(rows) < 0.05
        logits += np.where(empty, 0, 0.7 * (codes / 2**32 - 0.5))
        digits = np.frombuffer(codes.astype(">u4").tobytes().hex().encode(), "S8")
        tsv.append(pa.array(digits, mask=empty).cast(pa.string()))
        vw.append(tsv[-1])
    return random.random(rows) < 1 / (1 + np.exp(-logits)), tsv, vw


def generate(folder: Path, name: str, rows: int, seed: int) -> Files:
    files = Files(folder / f"{name}.tsv", folder / f"{name}.vw")
    random = np.random.default_rng(seed)
    with files.tsv.open("w") as tsv_file, files.vw.open("w") as vw_file:
        for start in range(0, rows, _BLOCK_ROWS):
            clicks, tsv, vw = _block(min(_BLOCK_ROWS, rows - start), random)
            for file, labels, cells, separator, nulls in (
                (tsv_file, ("1", "0"), tsv, "\t", "replace"),
                (vw_file, ("1 |", "-1 |"), vw, " ", "skip"),
            ):
                first = pa.array(np.where(clicks, *labels))
                lines = pc.binary_join_element_wise(first, *cells, separator, null_handling=nulls)
                file.write("\n".join(lines.to_pylist()) + "\n")
    return files


def _run(command: list[Any]) -> tuple[float, float]:
    """Return the seconds taken, and the most resident MB seen in any `psrpc worker` beneath it."""
    started, peak = time.perf_counter(), 0
    workers: set[psutil.Process] = set()
    with tempfile.TemporaryFile() as log, psutil.Popen(command, stdout=log, stderr=log) as process:
        try:
            while time.perf_counter() < started + _RUN_TIMEOUT_S:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=0.2)
                    break
                with contextlib.suppress(psutil.NoSuchProcess):
                    workers = workers or set(_workers(process))
                    peak = max([peak, *(worker.memory_info().rss for worker in workers)])
        finally:
            seconds = time.perf_counter() - started
            if process.returncode is None:
                process.kill()
        if process.returncode != 0:
            log.seek(0)
            raise RuntimeError(f"{command} failed:\n{log.read().decode(errors='replace')[-4000:]}")
    return seconds, peak / 1e6


def _workers(process: psutil.Process) -> list[psutil.Process]:
    workers = [child for child in process.children(recursive=True) if "worker" in child.cmdline()]
    return workers if len(workers) == 2 else []


def _train(files: Files, *options: Any) -> tuple[float, float]:
    return _run([sys.executable, "-m", "psrpc", "train", files.tsv, "--epochs", "1", "--json", *options])


def _log_loss(logits: np.ndarray, test: Files) -> float:
    clicks = np.array([line[0] == "1" for line in test.tsv.read_text().splitlines()])
    return float((np.logaddexp(0, logits) - clicks * logits).mean())


def measure(rounds: int, shrink: int) -> dict[str, Any]:
    """Timed runs train and write no model, for either tool. One more run of each gives its log-loss."""
    rows = max(ROWS // shrink, 1000)
    python = peer_python("vowpalwabbit")
    compileall.compile_dir(ROOT / "psrpc", quiet=2)  # As installing does, and has done for the peer.
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        train, tenth = generate(folder, "train", rows, 1), generate(folder, "tenth", rows // 10, 2)
        test = generate(folder, "test", min(TEST_ROWS, rows), 3)
        _train(train, "--test", test.tsv, "--out", folder / "model")  # This also caches the kernels.
        losses = {"psrpc": json.loads((folder / "model/metrics.json").read_text())["test"]["logloss"]}
        vw = [python, "-m", "vowpalwabbit", *_VW_OPTIONS]
        if python:
            _run([*vw, "-d", train.vw, "-f", folder / "vw.model"])
            _run([*vw, "-d", test.vw, "-t", "-i", folder / "vw.model", "-p", folder / "vw.logits"])
            losses["Vowpal Wabbit"] = _log_loss(np.loadtxt(folder / "vw.logits"), test)
        seconds: dict[str, list[float]] = {name: [] for name in losses}
        peaks = []
        for index in range(rounds):
            for name in reversed(losses) if index % 2 else losses:
                taken, peak = _train(train) if name == "psrpc" else _run([*vw, "-d", train.vw])
                seconds[name].append(taken)
                peaks.append(peak)
        memory = {rows // 10: _train(tenth)[1], rows: max(peaks)}
    return {"rows": rows, "seconds": seconds, "logloss": losses, "worker_mb": memory}
