"""Synchronous SGD, driven from the scheduler through the Worker services.

Run `python examples/scheduler_sgd.py`. The file is also the plugin that the scheduler and the workers load.
"""

import json
import zlib
from functools import cache

import numpy as np

import psrpc

TRUE_WEIGHTS = np.linspace(-1, 1, 20)


@cache
def worker_state(node):
    """Each worker has its own generated examples."""
    features = np.random.default_rng(zlib.crc32(node.name.encode())).normal(size=(500, len(TRUE_WEIGHTS)))
    weights = psrpc.connect(node.scheduler).tensor("weights", len(TRUE_WEIGHTS))
    return features, features @ TRUE_WEIGHTS, weights


@psrpc.commands.handler("gradient")
def gradient(node, _):
    features, targets, weights = worker_state(node)
    return (features.T @ (features @ weights.pull() - targets) / len(targets)).tobytes()


@psrpc.commands.handler("fit")
def fit(node, body):
    with psrpc.connect(node.scheduler) as ps:
        weights = ps.tensor("weights", len(TRUE_WEIGHTS), optimizer=psrpc.optim.SGD(lr=0.5))
        for _ in range(json.loads(body)["steps"]):
            replies = psrpc.commands.send("gradient", to="workers", scheduler=node.scheduler)
            weights.push(np.mean([np.frombuffer(reply) for reply in replies.values()], axis=0))
        return json.dumps({"workers": len(replies), "weights": weights.pull().tolist()}).encode()


if __name__ == "__main__":
    plugin = ["--plugin", __file__]
    with psrpc.LocalCluster(servers=1, workers=2, scheduler_args=plugin, worker_args=plugin) as cluster:
        replies = psrpc.commands.send("fit", b'{"steps": 30}', to="scheduler", scheduler=cluster.address)
    result = json.loads(replies["scheduler"])
    print(f"{result['workers']} workers; largest error: {np.abs(result['weights'] - TRUE_WEIGHTS).max():.2g}")
