"""The disk tier, for --spill-dir: rows that do not fit in memory lie in files, and their keys stay in the index.

Start at `spill.py`, which reads the rows that waiting batches need, and evicts others. A server has one of those.

- `cache.py` and `slots.py` write one table's rows out, and size its file.
- `frames.py` moves rows between a *frame* in memory and a *slot* in the file. `entries.py` defines what a slot holds.
- `jobs.py`, `files.py` and `transfer.py` do the I/O, away from the event loop.
"""
