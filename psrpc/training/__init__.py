"""Trains linear models and factorization machines on a cluster, and predicts without one."""
