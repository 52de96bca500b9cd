"""A front for a cluster that carries out unary calls but loses some answers, so clients must repeat them."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle

import grpc

from psrpc.v1 import scheduler_pb2

LOSE_EVERY = {"OpenSession": 2, "OpenTable": 2, "CloseSession": 2, "Push": 5, "Pull": 7}


class LossyProxy(grpc.GenericRpcHandler):
    """Every view that it passes on names the proxy as each server. It spreads calls over the real ones."""

    def __init__(self, scheduler, servers):
        self.lost = Counter()
        self._calls = Counter()
        self._stack = ExitStack()
        self._scheduler, *channels = [
            self._stack.enter_context(grpc.insecure_channel(address)) for address in [scheduler, *servers]
        ]
        self._servers = cycle(channels)
        self._listener = grpc.server(self._stack.enter_context(ThreadPoolExecutor(4)), handlers=[self])
        self.address = f"127.0.0.1:{self._listener.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self._listener.start()
        return self

    def __exit__(self, *_):
        self._listener.stop(0).wait()
        self._stack.close()

    def service(self, details):
        return grpc.unary_unary_rpc_method_handler(
            lambda request, context: self._forward(details.method, request, context)
        )

    def _forward(self, path, request, context):
        method, to_scheduler = path.rpartition("/")[2], path.startswith("/psrpc.v1.Scheduler/")
        channel = self._scheduler if to_scheduler else next(self._servers)
        try:
            response = channel.unary_unary(path)(request, timeout=30)
        except grpc.RpcError as error:
            context.abort(error.code(), error.details())
        self._calls[method] += 1
        if method in LOSE_EVERY and self._calls[method] % LOSE_EVERY[method] == 1:
            self.lost[method] += 1
            context.abort(grpc.StatusCode.UNAVAILABLE, "the answer was lost")
        if not to_scheduler:
            return response
        message = getattr(scheduler_pb2, f"{method}Response").FromString(response)
        if hasattr(message, "view"):
            for member in message.view.servers:
                member.address = self.address
        return message.SerializeToString()
