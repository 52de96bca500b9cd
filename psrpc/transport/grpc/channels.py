"""Calling a service."""

import asyncio
import logging
import math
import weakref
from functools import partial
from typing import Any, cast

import grpc

from psrpc.transport import addresses
from psrpc.transport.grpc.options import CHANNEL_OPTIONS
from psrpc.transport.security import Security
from psrpc.transport.tokens import Metadata

log = logging.getLogger(__name__)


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
