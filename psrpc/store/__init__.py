"""Rows in flat memory, and the compiled kernels that find, read and update them. docs/store.md has the design.

Start at `table.py` for one table. `tables.py` serves a whole batch with the kernels of `batches.py`, which see each
table through its `descriptor.py`. `limited.py` and `ages.py` add table limits.
"""
