"""Overrides of a plan that lead a few cheap seeds to what is rare among the rest."""

from psrpc.protocol.client.session import Limits
from psrpc.spec import TableSpec
from tests.simulator.plan import CHURNED, LEDGER_COLUMNS
from tests.simulator.storage import DISK


def chains(*faults, **overrides):
    """A cluster that is small and otherwise sound."""
    network = {"loss": 0, "duplication": 0, "reordering": 0, "latency_s": 0.002, "limits": Limits()}
    sizes = {"slice_keys": 2**14, "part_bytes": 2**23, "call_bytes": 2**28, "piece_bytes": 2**19}
    cluster = {
        "servers": 1,
        "replicas": 1,
        "shards": 4,
        "workers": 1,
        "has_outsider": False,
        "has_ragged": False,
    }
    saves = {"checkpoint_dir": DISK, "increments": True, "keep": 1, "max_links": 1024, "least_removals": 1024}
    work = {"tables": [], "churned": (TableSpec(CHURNED, 2, "int32"),), "faults": ["save_changes", *faults]}
    return network | sizes | cluster | saves | work | overrides


def rollback(*faults, consistency="async", **overrides):
    ledger = TableSpec("t", LEDGER_COLUMNS, "int32", consistency=consistency)
    work = {"tables": [ledger], "churned": (), "workers": 3, "phases": 1}
    return chains("restore_tables", *faults, **work | overrides)


def followed(*faults, replicas=1, **overrides):
    """`faults` and `replicas` are the follower's."""
    follower = {"servers": replicas, "replicas": replicas, "loss": 0, "latency_s": 0.02, "piece_bytes": 500}
    follower["faults"] = list(faults)
    return chains("save_changes", "save", is_followed=True, follower=follower, **overrides)
