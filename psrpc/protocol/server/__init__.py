"""A server's decisions: admit a batch, order it and apply it. Start at `node.py`."""
