"""Reading the scheduler's stream of views. A server that falls behind takes many in one step."""

import asyncio
import copy
import time
from collections.abc import AsyncGenerator
from typing import Any

import grpc

from psrpc.protocol.cluster.changes import apply
from psrpc.runtime import loop
from psrpc.v1.common_pb2 import View
from psrpc.v1.scheduler_pb2 import RegisterServerResponse, ViewChange

MIN_GATHER_S, MAX_GATHER_S = 0.002, 0.05


async def in_batches(call: Any) -> AsyncGenerator[list[RegisterServerResponse], None]:
    """After each batch, responses are gathered for twice as long as it took. An error comes after all before it."""
    reading, gathers_until_s = asyncio.ensure_future(call.read()), 0.0
    try:
        while (response := await reading) is not grpc.aio.EOF:
            batch, reading = [response], asyncio.ensure_future(call.read())
            while (left_s := gathers_until_s - time.monotonic()) >= MIN_GATHER_S:
                await asyncio.wait([reading], timeout=left_s)
                if not reading.done() or reading.exception() or reading.result() is grpc.aio.EOF:
                    break
                batch.append(reading.result())
                reading = asyncio.ensure_future(call.read())
            began_s = time.monotonic()
            yield batch
            now_s = time.monotonic()
            gathers_until_s = now_s + min(2 * (now_s - began_s), MAX_GATHER_S)
    finally:
        call.cancel()
        await loop.cancel(reading)


def catch_up(view: View, responses: list[RegisterServerResponse]) -> tuple[View, list[ViewChange]]:
    """The latest view, and the changes that lead to it if no whole view came between. `view` is left as it is."""
    whole, changes = None, list[ViewChange]()
    for response in responses:
        if response.changes:
            changes += response.changes
        else:
            whole, changes = response.view, []
    view = whole or copy.copy(view)
    for change in changes:
        apply(view, change)
    return view, [] if whole else changes
