"""The examples' model in Python: as a worker beside them, and on one machine for comparison."""

import numpy as np

import psrpc

BATCH_SIZE = 16
LR = 0.05
# Neighbours, which would all be one key if they passed through a double.
KEYS = np.uint64(2**64 - 1) - np.arange(45, dtype=np.uint64)


def examples(step, rank, workers):
    """Each example's two features, and its label."""
    n = (step * workers + rank) * BATCH_SIZE + np.arange(BATCH_SIZE)
    features = np.stack([n % 32, 32 + n % 13], axis=1)
    return features, features.sum(axis=1) / 32


def train(ps, steps, before_step=lambda step: None):
    weights = ps.table("example/weights", consistency="sync", optimizer=psrpc.optim.SGD(lr=LR))
    visits = ps.table("example/visits")
    for step in range(steps):
        before_step(step)
        features, labels = examples(step, ps.rank, ps.workers)
        keys = KEYS[features.ravel()]
        residuals = weights.pull(keys).reshape(-1, 2).sum(axis=1) - labels
        weights.push(keys, residuals.repeat(2))
        visits.push(keys, np.ones(len(keys)))


def train_alone(steps, workers):
    """The weights, the visits, and the loss by step and rank."""
    weights, visits, losses = np.zeros(len(KEYS)), np.zeros(len(KEYS)), np.zeros((steps, workers))
    for step in range(steps):
        gradients = np.zeros(len(KEYS))
        for rank in range(workers):
            features, labels = examples(step, rank, workers)
            residuals = weights[features].sum(axis=1) - labels
            np.add.at(gradients, features, residuals[:, None])
            np.add.at(visits, features, 1)
            losses[step, rank] = np.mean(residuals**2)
        weights -= LR * gradients
    return weights, visits, losses
