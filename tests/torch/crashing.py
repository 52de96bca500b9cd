"""Runs a training program whose ranks kill themselves at planned points.

`crashing PROGRAM PLAN` is one rank. With `--supervise`, it starts two ranks again and again, as torchrun does but
with no delay, first with no crash and then with PLAN. Each run that ends prints what it has learned, as a digest.
"""

import asyncio
import hashlib
import json
import multiprocessing
import multiprocessing.connection
import os
import runpy
import shutil
import signal
import sys
from pathlib import Path

import torch

import psrpc
import psrpc.torch
from psrpc.client import checkpoints
from psrpc.torch.updates import Updater
from psrpc.transport.addresses import reserve_port

# The docs' program has a process group. This one has only psrpc's, and keeps its dense layer on the servers.
WITHOUT_DDP = """
import torch, psrpc.torch
ps = psrpc.connect()
torch.manual_seed(0)
options = {"optimizer": psrpc.optim.Adam(lr=0.1), "consistency": "sync", "reduce": "mean"}
words = psrpc.torch.EmbeddingBag(ps, "words", 8, init=psrpc.init.Normal(), **options)
model = torch.nn.Sequential(words, torch.nn.Dropout(), torch.nn.Linear(8, 1))
psrpc.torch.Parameters(ps, "dense", model, **options)
optimizer = psrpc.torch.Optimizer(model)
torch.manual_seed(ps.rank)
if state := psrpc.torch.load(ps, "run"):
    torch.set_rng_state(state["random"])
first = state["step"] if state else 0
for step in range(first, 31):
    if step % 10 == 0 and not (state and step == first):
        psrpc.torch.save(ps, "run", {"step": step, "random": torch.get_rng_state()})
    optimizer.param_groups[0]["lr"] = 0.1 / (1 + step // 4)
    model(torch.randint(50, (32, 3))).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
ps.close()
"""


def die(victim):
    """`victim` is a rank, or "all", for which the test does the killing."""
    Path(f"crashed-{len(list(Path().glob('crashed-*')))}").touch()
    if victim == "all":
        print("kill everything", flush=True)
        signal.pause()
    os.kill(os.getpid(), signal.SIGKILL)


def plant(victim, point, count):
    """Die at the `count`th time that this process comes to `point`."""
    owner, name, is_after = {
        "before a push": (Updater, "send", False),
        "in a push": (Updater, "send", True),
        "before a save": (psrpc.torch, "save", False),
        "in a save": (checkpoints, "save", None),
        "in a load": (checkpoints, "restore", None),
        "after a save": (psrpc.torch, "save", True),
    }[point]
    real, calls = getattr(owner, name), []

    def planted(*arguments, **options):
        calls.append(None)
        if len(calls) != count:
            return real(*arguments, **options)
        if is_after is None:  # Once the scheduler is likely to be at work.
            asyncio.get_running_loop().call_later(0.01, die, victim)
            return real(*arguments, **options)
        if is_after:
            real(*arguments, **options)
        return die(victim)

    setattr(owner, name, planted)


def run_rank(program, plan):
    rank, done = int(os.environ["RANK"]), len(list(Path().glob("crashed-*")))
    if done < len(plan) and str(rank) == str(plan[done][0]).replace("all", "0"):
        plant(*plan[done])
    torch.set_num_threads(1)
    names = runpy.run_path(program)
    digest = hashlib.sha256()
    for _, table in sorted(psrpc.read_checkpoint("checkpoints/run").items()):
        for array in (table.keys, table.values, *table.state.values()):
            digest.update(array.tobytes())
    for tensor in names["model"].state_dict().values():
        digest.update(tensor.numpy().tobytes())
    resumed = names["state"]["step"] if names["state"] else None
    sys.stdout.write(f"result {json.dumps([rank, resumed, digest.hexdigest()])}\n")


def supervise(program, plan):
    def rank_main(rank, port):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        run_rank(program, plan)

    for _ in range(len(plan) + 1):
        holder, port = reserve_port("127.0.0.1")
        ranks = [
            multiprocessing.get_context("fork").Process(target=rank_main, args=(r, port)) for r in range(2)
        ]
        with holder:
            for rank in ranks:
                rank.start()
            while (running := [r for r in ranks if r.exitcode is None]) and not any(
                r.exitcode for r in ranks
            ):
                multiprocessing.connection.wait([rank.sentinel for rank in running])
            for rank in ranks:
                rank.kill()
                rank.join()
    if any(rank.exitcode for rank in ranks):
        sys.exit("the last run failed")


def main(program, plan, *flags):
    if not flags:
        return run_rank(program, json.loads(plan))
    torch.optim.SGD([torch.empty(0)])  # It imports much, which the ranks then inherit.
    supervise(program, [])
    shutil.rmtree("checkpoints/run")
    if not os.fork():  # A process that has connected cannot fork clients.
        with psrpc.connect() as ps:
            ps.drop_table("words")
            ps.drop_table("dense")
        os._exit(0)
    os.wait()
    return supervise(program, json.loads(plan))


if __name__ == "__main__":
    main(*sys.argv[1:])
