"""Runs the production protocol code through seeded faults, in virtual time. Start at `simulation.py`."""
