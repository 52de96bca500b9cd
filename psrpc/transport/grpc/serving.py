"""Serving a service: its handlers, its token check, and the address that it listens on."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any, cast

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from psrpc.errors import Error, InvalidArgumentError, PermissionDeniedError, UnavailableError
from psrpc.transport import addresses
from psrpc.transport.grpc.errors import Context, abort
from psrpc.transport.grpc.options import SERVER_OPTIONS
from psrpc.transport.roles import FOR_READERS
from psrpc.transport.security import WRONG_TOKEN, Security

STOP_GRACE_S = 0.2

log = logging.getLogger(__name__)


def _log_call(request: object, context: Context) -> None:
    if request is not None and log.isEnabledFor(logging.DEBUG):
        log.debug("received %s from %s", type(request).__name__.removesuffix("Request"), context.peer())


def unary(method: Callable[[Any], Awaitable[Any]]) -> Callable[[Any, Context], Awaitable[Any]]:
    """Make a gRPC method of one that takes a request and raises psrpc errors."""

    async def handle(request: Any, context: Context) -> Any:
        _log_call(request, context)
        try:
            return await method(request)
        except Error as error:
            await abort(context, error)

    return handle


def streaming(method: Callable[[Any], AsyncIterator[Any]]) -> Callable[[Any, Context], Awaitable[None]]:
    """Like `unary`, for a method that yields its responses."""

    async def handle(request: Any, context: Context) -> None:
        _log_call(request, context)
        try:
            async with contextlib.aclosing(cast(AsyncGenerator[Any, None], method(request))) as responses:
                async for response in responses:
                    await context.write(response)
        except Error as error:
            await abort(context, error)
        except grpc.aio.InternalError:
            log.debug("%s left during a write", context.peer())

    return handle


class _TokenGate(grpc.aio.ServerInterceptor):
    """Picks a call's handler at its start, and is not on its messages' way."""

    def __init__(self, security: Security) -> None:
        self._security = security

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        metadata, path = handler_call_details.invocation_metadata, handler_call_details.method
        try:
            is_reader = not path.startswith("/grpc.health.v1.Health/") and self._security.is_read_token(
                metadata
            )
        except PermissionDeniedError:
            return grpc.stream_stream_rpc_method_handler(self._refuse)
        if not is_reader or path in FOR_READERS:
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(partial(self._refuse_reader, path.rpartition("/")[2]))

    @staticmethod
    async def _refuse_reader(method: str, _: object, context: Context) -> None:
        message = f"the read token does not admit {method:.80}; set the cluster's own token as PSRPC_TOKEN"
        await abort(context, PermissionDeniedError(message))

    @staticmethod
    async def _refuse(_: object, context: Context) -> None:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, WRONG_TOKEN)


class Listener:
    def __init__(self, host: str, port: int, service: str, healths: Any) -> None:
        self.host = host
        self.port = port
        self.address = addresses.join(host, port)
        self._service = service
        self._healths = healths

    async def set_serving(self, is_serving: bool) -> None:
        """Set the named service's health. The whole server's, "", stays SERVING until it stops."""
        statuses = health_pb2.HealthCheckResponse
        await self._healths.set(self._service, statuses.SERVING if is_serving else statuses.NOT_SERVING)

    async def advertised(self, advertise: str | None, schedulers: str) -> str:
        """The address to give to others. It may wait for the scheduler's name to exist."""
        if advertise:
            return addresses.join(*addresses.split(advertise, self.port))
        if not addresses.is_wildcard(self.host):
            return self.address
        attempts = 0
        while True:
            try:
                return addresses.join(await asyncio.to_thread(self._own_host, schedulers), self.port)
            except OSError as error:
                if (attempts := attempts + 1) % 60 == 1:
                    log.warning("waiting for a route to %s (%s)", schedulers, error)
                await asyncio.sleep(0.5)

    def _own_host(self, schedulers: str) -> str:
        """The route to a scheduler on this same machine may be loopback, which no other machine can use."""
        scheduler, own = addresses.first_route(schedulers)
        name, port = addresses.split(scheduler)
        is_scheduler = port == self.port
        if not addresses.is_spelled_loopback(own) or is_scheduler or not (hosts := addresses.outward_hosts()):
            return own
        if addresses.is_spelled_loopback(name):  # Port mappings and certificates may depend on it.
            log.warning(
                "advertising %s, which other machines cannot reach; to serve them, give --advertise", own
            )
            return own
        if len(hosts) > 1:
            raise InvalidArgumentError(
                f"{name} is a loopback address on this machine; give --advertise with the address that "
                f"other machines use, such as {' or '.join(hosts)}"
            )
        log.warning(
            "%s is a loopback address here, so advertising %s; --advertise gives another", name, *hosts
        )
        return hosts[0]


@contextlib.asynccontextmanager
async def listen(
    address: str,
    security: Security,
    servicer: object,
    service: str,
    add_to_server: Callable[[Any, Any], None],
    *,
    is_serving: bool = True,
    gates: Sequence[grpc.aio.ServerInterceptor] = (),
) -> AsyncIterator[Listener]:
    """Serve `service`, named in full, with standard health and reflection."""
    host, port = addresses.split(address)
    security.check_for_service()
    check_address(host, port, security, "--listen")
    gates = [_TokenGate(security), *gates] if security.token else gates
    server = grpc.aio.server(interceptors=gates, options=list(SERVER_OPTIONS.items()))
    healths = health.aio.HealthServicer()
    add_to_server(servicer, server)
    health_pb2_grpc.add_HealthServicer_to_server(healths, server)
    reflection.enable_server_reflection([service, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        if security.uses_tls:
            port = server.add_secure_port(addresses.join(host, port), security.server_credentials())
        else:
            port = server.add_insecure_port(addresses.join(host, port))
    except RuntimeError:
        raise UnavailableError(f"cannot listen on {address}; choose another with --listen") from None
    listener = Listener(host, port, service, healths)
    await listener.set_serving(is_serving)
    await server.start()
    try:
        yield listener
    finally:
        await healths.enter_graceful_shutdown()
        await server.stop(STOP_GRACE_S)


def check_address(host: str, port: int, security: Security, flags: str) -> None:
    """Raise unless this process may and can listen there. `flags` are those that chose the address."""
    address = addresses.join(host, port)
    try:
        host.encode("idna")  # As the resolver will.
        if not (security.may_listen_anywhere or addresses.is_loopback(host)):
            raise InvalidArgumentError(
                f"{address} can be reached from other machines; set a token (PSRPC_TOKEN or --token-file), "
                "use mutual TLS, or accept the risk with --insecure"
            )
        if (
            security.may_listen_anywhere
            and not addresses.is_spelled_loopback(host)
            and addresses.is_loopback(host)
        ):
            log.warning(
                "%s is a loopback address here, which other machines cannot reach; to serve them, give 0.0.0.0 to %s",
                host,
                flags,
            )
        if port:  # gRPC does not say why it cannot bind.
            with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                trial.bind((host, port))
    except UnicodeError:
        raise InvalidArgumentError(f"{host!r:.200} is not a host name; correct {flags}") from None
    except OSError as error:
        raise UnavailableError(
            f"cannot listen on {address}: {error.strerror}; choose another address with {flags}"
        ) from None
