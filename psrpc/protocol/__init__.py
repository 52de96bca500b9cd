"""Decisions, with no I/O and no clock: each class takes events and the time, so a simulator can run it."""
