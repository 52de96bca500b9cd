"""Telling a refused TLS handshake from a peer that has died. gRPC reports both as a closed socket."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Iterator

import grpc

from psrpc.errors import Error, PermissionDeniedError, UnavailableError
from psrpc.transport import addresses
from psrpc.transport.grpc.errors import translate
from psrpc.transport.security import Security

PROBE_S = 2.0
_HANG_UPS = ("socket closed", "reset by peer", "broken pipe", "handshake")


async def diagnose(failure: grpc.RpcError, peer: str, address: str, security: Security) -> Error:
    """Like `translate`, but it may shake hands with the peer again to learn why it hung up."""
    error, details = translate(failure, peer), (failure.details() or "").lower()
    if not isinstance(error, UnavailableError):
        return error
    if "wrong_version_number" in details:
        return PermissionDeniedError(f"{peer} does not use TLS; give both ends the same TLS settings")
    if details.startswith("failed to connect") and any(sign in details for sign in _HANG_UPS):
        with contextlib.suppress(OSError):
            if cause := await asyncio.to_thread(_find_cause, address, security):
                return PermissionDeniedError(f"{peer} {cause}")
    return error


def _find_cause(address: str, security: Security) -> str | None:
    if not security.uses_tls:
        with _shake_hands(address, security):
            return "uses TLS; give --tls-ca (PSRPC_TLS_CA)"
    # Twice, since a process may die after one handshake, but cannot then make another.
    if not all(_hangs_up(address, security) for _ in range(2)):
        return None
    if security.certificates and security.certificates.files.certificate:
        return "refused this process's certificate; use one that its --tls-ca has signed and that has not expired"
    return "asks for a certificate; give --tls-cert and --tls-key (PSRPC_TLS_CERT, PSRPC_TLS_KEY)"


def _hangs_up(address: str, security: Security) -> bool:
    """In TLS 1.3 the client's certificate is judged after its handshake. If it passes, gRPC speaks first."""
    with _shake_hands(address, security) as connection:
        try:
            return not connection.recv(1)
        except (ssl.SSLError, ConnectionError):
            return True


@contextlib.contextmanager
def _shake_hands(address: str, security: Security) -> Iterator[ssl.SSLSocket]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # No data is sent or believed.
    context.set_alpn_protocols(["h2"])
    if security.certificates:
        security.certificates.load_identity(context)
    with (
        socket.create_connection(addresses.split(address), PROBE_S) as plain,
        context.wrap_socket(plain) as connection,
    ):
        yield connection
