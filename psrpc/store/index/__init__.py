"""From a key to the address of its record. Start at `index.py`."""
