"""The scheduler's decisions, with no I/O. Start at `Cluster` in `state.py`, which holds the view.

- Servers: `membership.py` keeps the shard map, with `placement.py` and `zones.py`. `detection.py` finds failures.
- Clients: `sessions.py` keeps sessions, groups and barriers. `job.py` deals training tasks.
- Checkpoints: `checkpoints.py` queues saves and restores, and `following.py` is a follower's loop.
- Storing the view: `changes.py`, `state_store.py`, and `election.py` for etcd.
"""
