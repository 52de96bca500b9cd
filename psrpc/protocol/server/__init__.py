"""A server's decisions, with no I/O and no clock.

Start at `node.py`. It checks a batch (`validation.py`), finds room for it (`budget.py`), orders it, and applies it
(`replica.py`). `saving.py`, `loading.py` and `move.py` copy shards to and from checkpoints and other servers.
"""
