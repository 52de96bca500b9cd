"""Trains linear models and factorization machines on a cluster, and predicts without one.

Start at `job.py`, which leads a job on files from the user's process, as `stream.py` does for a stream. Workers run
`steps.py`, on batches from `feed.py`. The mathematics is in `scoring.py` and `losses.py`, and `model.py` predicts.
"""
