"""What both ends of a stream share: the batch format, resending, shards and clocks. Start at `outbox.py`."""
