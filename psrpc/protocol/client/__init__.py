"""A client's decisions: what to send next, and when a call is over. Start at `session.py`."""
