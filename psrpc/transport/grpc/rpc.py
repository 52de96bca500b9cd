"""gRPC channels and listeners, with the options that a long-lived cluster needs."""

import asyncio
import contextlib
import logging
import math
import os
import socket
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn, cast

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from psrpc.errors import Error, InvalidArgumentError, PermissionDeniedError, UnavailableError
from psrpc.protocol.wire import failures
from psrpc.transport import addresses
from psrpc.transport.roles import FOR_READERS
from psrpc.transport.security import WRONG_TOKEN, Security
from psrpc.transport.tokens import Metadata

# gRPC reads these when it starts. Its fork handlers abort a child that only wants to do other work.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

MAX_MESSAGE_BYTES = 2**25
STOP_GRACE_S = 0.2
Context = grpc.aio.ServicerContext[Any, Any]

_OPTIONS = {
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.max_send_message_length": MAX_MESSAGE_BYTES,
    # gRPC's own threads answer pings, so a peer that only holds the GIL stays alive.
    "grpc.keepalive_time_ms": 3000,
    "grpc.keepalive_timeout_ms": 7000,
    "grpc.http2.ping_timeout_ms": 7000,
    "grpc.http2.max_pings_without_data": 0,
}
CHANNEL_OPTIONS = _OPTIONS | {
    "grpc.enable_http_proxy": 0,
    "grpc.enable_retries": 0,
    "grpc.use_local_subchannel_pool": 1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 250,
    "grpc.min_reconnect_backoff_ms": 5000,  # Despite its name, how long one attempt may take.
    "grpc.dns_min_time_between_resolutions_ms": 500,
    "grpc.service_config_disable_resolution": 1,
}
_SERVER_OPTIONS = _OPTIONS | {
    "grpc.so_reuseport": 0,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 1000,
    "grpc.http2.max_ping_strikes": 0,
}
_STATUSES = {status.value[0]: status for status in grpc.StatusCode}
_ANSWERED = "psrpc-answered"
"""Tells a service's own UNAVAILABLE from the one that gRPC makes when nobody answers."""

log = logging.getLogger(__name__)


class TooOldError(Error):
    """The peer lacks the method that was called."""


class _Channel:
    """A channel whose calls carry the present tokens, and which reconnects with the present certificates.

    gRPC's call credentials need TLS, its interceptors leak, and its channels cannot change their certificates.
    """

    def __init__(
        self, api: Any, address: str, security: Security, metadata: Metadata, has_tokens: bool = True
    ) -> None:
        self._api = api
        self._address = address
        self._security = security
        self._metadata = metadata
        self._has_tokens = has_tokens
        self._is_closed = False
        self._calls = weakref.WeakSet[grpc.aio.Call]()
        # Each closes a replaced channel once its calls have ended.
        self._closing: set[asyncio.Task[None]] = set()
        self._open()

    def __getattr__(self, name: str) -> Any:
        if not name.startswith(("unary_", "stream_")):
            return getattr(self._channel, name)
        # A method that is registered belongs to one channel.
        return lambda path, _registered_method=False, **codecs: partial(self._call, name, path, codecs)

    def close(self) -> Any:
        self._is_closed = True
        return self._channel.close() if self._api is grpc else self._close_all()

    async def _close_all(self) -> None:
        for call in list(self._calls):
            call.cancel()
        await self._channel.close()
        await asyncio.gather(*self._closing)

    def _call(
        self, kind: str, path: str, codecs: Any, *arguments: Any, metadata: Metadata = (), **options: Any
    ) -> Any:
        log.debug("calling %s at %s", path.rpartition("/")[2], self._address)
        if self._certificates is not self._security.certificates and not self._is_closed:
            self._renew()
        method = getattr(self._channel, kind)(path, **codecs)
        tokens = self._security.metadata if self._has_tokens else ()
        call = method(*arguments, metadata=(*tokens, *self._metadata, *metadata), **options)
        if self._api is grpc.aio:
            self._calls.add(call)
        return call

    def _open(self) -> None:
        target = "dns:///" + addresses.join(*addresses.split(self._address))
        log.info("connecting to %s", self._address)
        options: list[tuple[str, int | str]] = list(CHANNEL_OPTIONS.items())
        if self._security.server_name:
            options.append(("grpc.ssl_target_name_override", self._security.server_name))
        self._certificates = self._security.certificates
        self._channel: Any = (
            self._api.secure_channel(target, self._certificates.channel_credentials(), options)
            if self._certificates
            else self._api.insecure_channel(target, options)
        )

    def _renew(self) -> None:
        old = self._channel
        if self._api is grpc:  # Its one caller makes one call at a time.
            self._open()
            old.close()
        elif old.get_state() is not grpc.ChannelConnectivity.READY:
            # The peer may not have its new files yet.
            self._open()
            self._closing.add(closing := asyncio.create_task(old.close(grace=math.inf)))
            closing.add_done_callback(self._closing.discard)


def open_channel(
    address: str, security: Security, metadata: Metadata = (), *, has_tokens: bool = True
) -> grpc.aio.Channel:
    return cast(grpc.aio.Channel, _Channel(grpc.aio, address, security, metadata, has_tokens))


def open_blocking_channel(address: str, security: Security) -> grpc.Channel:
    return cast(grpc.Channel, _Channel(grpc, address, security, ()))


@contextlib.contextmanager
def unavailable_if_cancelled(reason: str) -> Iterator[None]:
    """Make a call that was cancelled, as by closing its channel, fail with UNAVAILABLE.

    gRPC raises CancelledError for it, which would end the awaiting task as if that had been cancelled.
    """
    try:
        yield
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        nothing = grpc.aio.Metadata()
        raise grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, nothing, nothing, reason) from None


def translate(error: grpc.RpcError, peer: str) -> Error:
    """The psrpc error for a failed call to `peer`, which is described as in "the scheduler at HOST:PORT"."""
    code, details = error.code().value[0], error.details() or "no details"
    kind = failures.kind_of(code)
    trailers: Any = error.trailing_metadata() or ()
    if kind is UnavailableError and any(key == _ANSWERED for key, _ in trailers):
        return UnavailableError(f"{peer} answered: {details}")
    if kind is UnavailableError and ("verification" in details.lower() or "CERTIFICATE" in details):
        return PermissionDeniedError(f"TLS with {peer} failed; check the CA and the certificates ({details})")
    # No service answers with these. gRPC makes them when a connection breaks in the middle of a call.
    is_broken = error.code() in (grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL) or (
        error.code() is grpc.StatusCode.UNKNOWN and details.startswith("Stream removed")
    )
    if kind is UnavailableError or is_broken:
        cause = details.removeprefix("failed to connect to all addresses; last error: ")
        return UnavailableError(f"{peer} cannot be reached ({cause})")
    if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED and "Deadline Exceeded" in details:
        details = f"{peer} did not answer in time"
    if error.code() is grpc.StatusCode.UNIMPLEMENTED:
        return TooOldError(f"{peer} failed: {details}")
    return kind(details) if kind else Error(f"{peer} failed: {details}")


async def abort(context: Context, error: Error) -> NoReturn:
    await context.abort(_STATUSES[failures.code_of(error)], str(error)[:2000], ((_ANSWERED, "1"),))
    raise AssertionError("abort raises")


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
    server = grpc.aio.server(interceptors=gates, options=list(_SERVER_OPTIONS.items()))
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
