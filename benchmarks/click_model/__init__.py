"""One PyTorch model, trained on each system. Start at `section.py`."""
