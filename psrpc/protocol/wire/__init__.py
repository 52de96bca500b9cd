"""What clients, servers and the scheduler share: the batch format, resending, shards, clocks and errors.

Start at `outbox.py`, which sends batches, and `inbox.py`, which receives them.
"""
