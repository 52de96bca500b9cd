"""The Worker service, which takes training tasks from the scheduler."""
