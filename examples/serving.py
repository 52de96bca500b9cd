"""From training to serving, and back to a good model, with no failed request.

Run `python examples/serving.py`. One process trains a recommender and never stops. Another answers HTTP requests
from a follower. This one sends those requests, spoils the model and rolls it back.
"""

import contextlib
import http.client
import json
import multiprocessing
import secrets
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlencode, urlsplit

import numpy as np

import psrpc

RANK, GOOD_ERROR, BAD_ERROR, WAIT_S = 4, 0.1, 0.5, 60
SPAWN = multiprocessing.get_context("spawn")
USERS = np.array([f"user-{number}@example.com" for number in range(200)])
ITEMS = np.array([f"sku-{number:04}" for number in range(100)])
_random = np.random.default_rng(0)
RATINGS = _random.normal(size=(len(USERS), 2)) @ _random.normal(size=(2, len(ITEMS)))  # What is to be learnt.


def model(ps):
    options = {"optimizer": psrpc.optim.Adagrad(lr=0.5), "init": psrpc.init.Normal(std=0.1)}
    return (
        ps.table("users", RANK, **options),
        ps.table("items", RANK, **options),
        ps.table("steps", dtype="int64"),
    )


def train(address, token):
    """The training process. It knows nothing of checkpoints, followers or rollbacks."""
    random = np.random.default_rng(1)
    with psrpc.connect(address, token=token) as ps:
        users, items, steps = model(ps)
        while True:
            who, what = random.integers(len(USERS), size=512), random.integers(len(ITEMS), size=512)
            user_keys, item_keys = psrpc.hash_keys(USERS[who]), psrpc.hash_keys(ITEMS[what])
            rows = ps.pull_many({users: user_keys, items: item_keys})
            error = ((rows[users] * rows[items]).sum(axis=1) - RATINGS[who, what])[:, None]
            ps.push_many(
                {
                    users: (user_keys, error * rows[items]),
                    items: (item_keys, error * rows[users]),
                    steps: ([0], [1]),
                }
            )
            time.sleep(0.002)  # As if it waited for the next events.


def serve(follower_address, read_token, ports):
    """The serving process: GET /?user=ID&item=ID&item=ID... gives a rating for each item."""
    ps = psrpc.connect(follower_address, token=read_token, read_only=True)
    users, items, steps = (ps.open_table(name) for name in ("users", "items", "steps"))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            query = parse_qs(urlsplit(self.path).query)
            rows = ps.pull_many(
                {users: psrpc.hash_keys(query["user"]), items: psrpc.hash_keys(query["item"]), steps: [0]}
            )
            answer = {"ratings": (rows[items] @ rows[users][0]).tolist(), "steps": rows[steps].item()}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        ports.put(server.server_port)
        server.serve_forever()


class Visitors:
    """Keeps sending requests, and measures the error of the answers. One that fails ends the program."""

    def __init__(self, port):
        self.count, self.error, self.steps = 0, None, 0
        self._port, self._leaving = port, threading.Event()
        self._visiting = ThreadPoolExecutor(1).submit(self._visit)

    def _visit(self):
        while not self._leaving.wait(0.01):
            answers = [self._ask(user) for user in USERS[:5]]
            self.error = np.sqrt(np.mean(([answer["ratings"] for answer in answers] - RATINGS[:5]) ** 2))
            self.count, self.steps = self.count + len(answers), answers[-1]["steps"]

    def _ask(self, user):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port, WAIT_S)) as connection:
            connection.request("GET", "/?" + urlencode({"user": user, "item": ITEMS}, doseq=True))
            return json.load(connection.getresponse())

    def wait_until(self, state, is_reached):
        deadline_s = time.monotonic() + WAIT_S
        while self.error is None or not is_reached():
            if self._visiting.done() or time.monotonic() > deadline_s:
                raise SystemExit(f"the served model was never {state}")
            time.sleep(0.01)
        print(f"{state}: error {self.error:.3f} after {self.steps} steps", flush=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._leaving.set()
        self._visiting.result()


def start(stack, function, *arguments):
    process = SPAWN.Process(target=function, args=arguments)
    process.start()
    stack.callback(process.join)
    stack.callback(process.terminate)


def main(stack):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    token, follower_token, read_token = (secrets.token_hex(32) for _ in range(3))

    flags = [f"--checkpoint-dir={folder / 'saved'}", "--checkpoint-every=1", "--checkpoint-incremental"]
    trainers = stack.enter_context(psrpc.LocalCluster(servers=1, scheduler_args=flags, token=token))
    ps = stack.enter_context(psrpc.connect(trainers.address, token=token))
    _, items, steps = model(ps)
    ps.checkpoint("start")  # So that the follower has every table from its first load on.
    start(stack, train, trainers.address, token)

    (folder / "read-token").write_text(read_token)
    reads = [f"--read-token-file={folder / 'read-token'}"]
    flags = [f"--follow={folder / 'saved'}", *reads]
    follower = psrpc.LocalCluster(servers=1, scheduler_args=flags, server_args=reads, token=follower_token)
    stack.enter_context(follower)
    start(stack, serve, follower.address, read_token, ports := SPAWN.Queue())

    with Visitors(ports.get(timeout=WAIT_S)) as visitors:
        visitors.wait_until("trained", lambda: visitors.error < GOOD_ERROR)
        ps.checkpoint("good", tables=["users", "items"])

        # Corrupt batches. They leave Adagrad's sums so large that training cannot mend these rows.
        noise = np.random.default_rng(2).normal(scale=1e9, size=(len(ITEMS), RANK))
        for _ in range(20):
            items.push(psrpc.hash_keys(ITEMS), noise)
        visitors.wait_until("spoiled", lambda: visitors.error > BAD_ERROR)

        ps.restore("good", tables=["users", "items"])  # The table of steps, and every session, go on.
        taken = steps.pull([0]).item()
        visitors.wait_until("rolled back", lambda: visitors.error < GOOD_ERROR and visitors.steps > taken)
    print(f"{visitors.count} requests, none failed")


if __name__ == "__main__":
    with contextlib.ExitStack() as cleanup:
        main(cleanup)
