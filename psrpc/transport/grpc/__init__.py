"""gRPC. Start at `channels.py` to call a service, or `serving.py` to be one. Every server has `lane.py`'s lane."""
