"""The scheduler's decisions: members, sessions, placement and training jobs. Start at `state.py`."""
