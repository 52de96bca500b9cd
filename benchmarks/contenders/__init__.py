"""The systems compared. Each module's `launch` starts some servers and yields a `System`."""

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.environments import ROOT

# Loaded by path: importing it from `psrpc` would need psrpc's dependencies in each peer's environment.
_spec = importlib.util.spec_from_file_location("workloads", ROOT / "psrpc" / "bench" / "workloads.py")
workloads = sys.modules["workloads"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(workloads)

# The peers have no replicas. They keep all fields in one table, which is their best layout.
SHARED_WORKLOADS = workloads.WORKLOADS | {
    name: workloads.REAL_STEPS[name] for name in ("small", "tables", "tables_spread")
}


@dataclass(frozen=True)
class System:
    server_pids: list[int]
    driver: Callable[[Any], Any]  # Makes and fills a table for a Load, and returns its Driver.


@dataclass(frozen=True)
class Contender:
    label: str
    module: str
    arguments: tuple[str, ...] = ()
    package: str | None = None  # What a peer needs installed.


CONTENDERS = {
    "shm": Contender("psrpc shm", "lanes", ("shm",)),
    "torch": Contender("PyTorch RPC", "torch_rpc", ("default",), "torch"),
    "tcp": Contender("psrpc tcp", "lanes", ("tcp",)),
    "torch-tcp": Contender("PyTorch RPC, TCP only", "torch_rpc", ("tcp",), "torch"),
    "grpc": Contender("psrpc grpc", "lanes", ("grpc",)),
    "mxnet": Contender("MXNet (ps-lite)", "mxnet_kvstore", (), "mxnet"),
    "socket": Contender("Bare socket, no store", "bare_socket"),
}
LANES = ("shm", "tcp", "grpc")
