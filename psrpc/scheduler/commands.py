"""Passing a command to the nodes that it names, and gathering their replies."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

import grpc

from psrpc.errors import DeadlineError, Error, InvalidArgumentError, ResourceExhaustedError
from psrpc.protocol.cluster.membership import LIVE
from psrpc.protocol.wire import failures
from psrpc.runtime import handlers
from psrpc.scheduler.jobs import Jobs
from psrpc.scheduler.state import State
from psrpc.transport.grpc.errors import translate, unavailable_if_cancelled
from psrpc.transport.grpc.options import MAX_MESSAGE_BYTES
from psrpc.v1 import command_pb2 as pb
from psrpc.v1.worker_pb2_grpc import WorkerStub

DEFAULT_TIMEOUT_S, MAX_TIMEOUT_S = 60, 7 * 86_400
Run = Callable[[pb.RunCommandRequest], Awaitable[pb.RunCommandResponse]]


class Commands:
    def __init__(self, state: State, jobs: Jobs) -> None:
        self.address = ""
        """Where handlers in this process find the scheduler."""
        self._state = state
        self._jobs = jobs

    async def send(self, request: pb.SendCommandRequest) -> pb.SendCommandResponse:
        if not 0 <= request.timeout_s <= MAX_TIMEOUT_S or len(request.body) > handlers.MAX_BODY_BYTES:
            raise InvalidArgumentError(
                f"a command has at most {handlers.MAX_BODY_BYTES} bytes, and a timeout_s up to {MAX_TIMEOUT_S}"
            )
        response = pb.SendCommandResponse()
        command = pb.RunCommandRequest(name=request.name, body=request.body)
        timeout_s = request.timeout_s or DEFAULT_TIMEOUT_S
        room = MAX_MESSAGE_BYTES // 2

        async def ask(role: str, run: Run, reply: pb.CommandReply) -> None:
            nonlocal room
            try:
                body = await _answer(run, command, timeout_s)
                if (room := room - len(body)) < 0:
                    raise ResourceExhaustedError(f"the replies pass {MAX_MESSAGE_BYTES // 2} bytes in all")
                reply.body = body
            except Error as error:
                where = role if role == reply.node else f"{role} {reply.node}"
                reply.code = failures.code_of(error)
                reply.error = f"command {command.name!r} failed on {where}: {error}"[:2000]

        nodes = self._nodes(request.to)
        await asyncio.gather(*(ask(role, run, response.replies.add(node=name)) for role, name, run in nodes))
        return response

    def _nodes(self, to: str) -> list[tuple[str, str, Run]]:
        place = handlers.Place("scheduler", "scheduler", self.address)
        nodes: list[tuple[str, str, Run]] = [("scheduler", "scheduler", partial(handlers.run, place))]
        nodes += [
            ("server", m.name, self._state.stub(m).RunCommand)
            for m in self._state.view.servers
            if m.state == LIVE
        ]
        nodes += [("worker", w.name, partial(self._run_on_worker, w.address)) for w in self._jobs.workers()]
        if to in ("all", "servers", "workers"):
            chosen = [node for node in nodes if to in ("all", node[0] + "s")]
        elif not (chosen := [node for node in nodes if node[1] == to]):
            raise InvalidArgumentError(f"no live node is named {to!r:.200}; see `psrpc status`")
        if len({name for _, name, _ in chosen}) < len(chosen):
            raise InvalidArgumentError("two of those nodes share a name; give each its own --name")
        return chosen

    async def _run_on_worker(self, address: str, command: pb.RunCommandRequest) -> pb.RunCommandResponse:
        channel = self._state.open_channel(address)
        try:
            response: pb.RunCommandResponse = await WorkerStub(channel).RunCommand(command)
            return response
        finally:
            await channel.close()


async def _answer(run: Run, command: pb.RunCommandRequest, timeout_s: float) -> bytes:
    try:
        async with asyncio.timeout(timeout_s):
            with unavailable_if_cancelled("it has left the cluster"):
                return bytes((await run(command)).body)
    except TimeoutError:
        raise DeadlineError(f"no answer came in {timeout_s:g} s; its handler may still be running") from None
    except grpc.RpcError as failure:
        raise translate(failure, "it") from None
