"""Makes the product's limits small enough for a few keys to reach, and its random choices follow the seed."""

import random
from contextlib import ExitStack, contextmanager

from psrpc.checkpoint import chain, manifest
from psrpc.protocol.cluster import (
    archive,
    checkpoints,
    detection,
    election,
    following,
    restoring,
    state_store,
    tips,
)
from psrpc.protocol.cluster import loading as load_calls
from psrpc.protocol.server import changes, eviction, loading, move, node, replica, saving
from psrpc.protocol.wire import link
from psrpc.store.index import index
from tests.simulator import memory

LEAST_CANDIDATES = 5


@contextmanager
def scaled_down(plan, seed):
    ids, is_small = random.Random(seed), plan.piece_bytes == 500
    values = [
        (node, "HELD_BUDGET_BYTES", plan.held_budget_bytes),
        (saving, "SLICE_KEYS", plan.slice_keys),
        (saving, "PART_BYTES", plan.part_bytes),
        (saving, "CALL_BYTES", plan.call_bytes),
        (load_calls, "CALL_BYTES", plan.call_bytes),
        (loading, "SLICE_KEYS", plan.slice_keys),
        (loading, "GROUP_KEYS", 4 * plan.slice_keys),
        (loading, "PIECE_BYTES", plan.piece_bytes),
        (loading, "SERVING_PIECE_BYTES", plan.piece_bytes // 2),
        (changes, "LEAST_REMOVALS", plan.least_removals),
        (chain, "MAX_LINKS", plan.max_links),
        (tips, "MAX_LINKS", plan.max_links),
        (following, "POLL_S", 0.5),
        (election, "PIECE_BYTES", 100 if is_small else election.PIECE_BYTES),
        (state_store, "MIN_CHANGES_BYTES", 0 if is_small else state_store.MIN_CHANGES_BYTES),
        (replica, "STATE_BYTES", 60 if is_small else replica.STATE_BYTES),
        (link, "LEAST_KEPT_KEYS", 1),
        (move, "PIECE_BYTES", plan.piece_bytes),
        (eviction, "LEAST_CANDIDATES", LEAST_CANDIDATES),
        (manifest, "new_id", lambda: ids.randbytes(8).hex()),
        # The index's salt decides between rows that are equally cold.
        (index.secrets, "randbits", random.Random(seed).getrandbits),
        *(
            (module.log, "disabled", True)
            for module in (archive, checkpoints, detection, following, node, restoring)
        ),
    ]
    with ExitStack() as stack, memory.without_allowance(plan):
        for owner, name, value in values:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
