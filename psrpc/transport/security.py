"""The tokens and the TLS settings, which hold for every service and lane."""

import codecs
import hmac
import os
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import grpc

from psrpc.errors import InvalidArgumentError
from psrpc.transport.settings import flag

MAX_FILE_BYTES = 2**20
Metadata = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Security:
    token: str | None = field(default=None, repr=False)
    ca: bytes | None = field(default=None, repr=False)
    certificate: bytes | None = field(default=None, repr=False)
    key: bytes | None = field(default=None, repr=False)
    mutual: bool = False
    server_name: str | None = None
    """The name to expect in every peer's certificate, in place of its address."""
    insecure: bool = False
    identity_files: tuple[str, str] | None = None
    """The paths of `certificate` and `key`."""
    ca_file: str | None = None
    read_token: str | None = field(default=None, repr=False)
    """A service admits readers with it. A client presents it if it has no other."""

    @classmethod
    def from_environment(cls, token: str | None = None) -> "Security":
        certificate, key = os.environ.get("PSRPC_TLS_CERT"), os.environ.get("PSRPC_TLS_KEY")
        security = cls(
            _token("PSRPC_TOKEN", "token", token),
            _read("PSRPC_TLS_CA"),
            _read("PSRPC_TLS_CERT"),
            _read("PSRPC_TLS_KEY"),
            flag("PSRPC_TLS_MUTUAL"),
            os.environ.get("PSRPC_TLS_SERVER_NAME") or None,
            flag("PSRPC_INSECURE"),
            (certificate, key) if certificate and key else None,
            os.environ.get("PSRPC_TLS_CA") or None,
            _token("PSRPC_READ_TOKEN", "read token"),
        )
        if bool(security.certificate) != bool(security.key):
            raise InvalidArgumentError("--tls-cert and --tls-key (PSRPC_TLS_CERT, PSRPC_TLS_KEY) go together")
        if security.mutual and not (security.ca and security.certificate):
            raise InvalidArgumentError("mutual TLS needs --tls-ca, --tls-cert and --tls-key")
        if security.server_name and not security.uses_tls:
            raise InvalidArgumentError("--tls-server-name does not turn TLS on; give --tls-ca too")
        if security.uses_tls:
            _check_tls_files(security)
        return security

    @property
    def uses_tls(self) -> bool:
        return bool(self.ca or self.certificate)

    @property
    def may_listen_anywhere(self) -> bool:
        return bool(self.token or self.mutual or self.insecure)

    @property
    def metadata(self) -> Metadata:
        token = self.token or self.read_token
        return (("authorization", f"Bearer {token}"),) if token else ()

    def admits(self, metadata: Iterable[Any]) -> bool:
        """Whether a call may do anything."""
        return not self.token or _presents(metadata, self.token)

    def is_read_token(self, metadata: Iterable[Any] | None) -> bool:
        return self.read_token is not None and _presents(metadata or (), self.read_token)

    def check_for_service(self) -> None:
        if self.read_token and self.token in (None, self.read_token):
            raise InvalidArgumentError(
                "the read token (PSRPC_READ_TOKEN or --read-token-file) would let its holders write; "
                "set a different one as the cluster's token too (PSRPC_TOKEN or --token-file)"
            )

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.ca, self.key, self.certificate)

    def server_credentials(self) -> grpc.ServerCredentials:
        if not self.key or not self.certificate:
            raise InvalidArgumentError("to listen with TLS, give --tls-cert and --tls-key")
        return grpc.ssl_server_credentials([(self.key, self.certificate)], self.ca, self.mutual)

    @cached_property
    def client_context(self) -> ssl.SSLContext:
        """`channel_credentials`, for the tcp lane."""
        context = self._context(ssl.PROTOCOL_TLS_CLIENT)
        if not self.ca:  # The roots that gRPC would trust.
            if roots := os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"):
                context.load_verify_locations(roots)
            else:
                context.load_default_certs()
        return context

    @cached_property
    def server_context(self) -> ssl.SSLContext:
        """`server_credentials`, for the tcp lane."""
        context = self._context(ssl.PROTOCOL_TLS_SERVER)
        context.verify_mode = ssl.CERT_REQUIRED if self.mutual else ssl.CERT_NONE
        context.num_tickets = 0  # No connection is resumed, so each shows its certificate.
        return context

    def _context(self, protocol: int) -> ssl.SSLContext:
        context = ssl.SSLContext(protocol)
        context.minimum_version = ssl.TLSVersion.TLSv1_3  # It never renegotiates, so a send never reads.
        if self.ca_file:
            context.load_verify_locations(self.ca_file)
        if self.identity_files:
            context.load_cert_chain(*self.identity_files, password=b"")
        return context


def _presents(metadata: Iterable[Any], token: str) -> bool:
    return hmac.compare_digest(dict(metadata).get("authorization", "").encode(), f"Bearer {token}".encode())


def _token(variable: str, what: str, given: str | None = None) -> str | None:
    token = given or os.environ.get(variable) or (_read(f"{variable}_FILE") or b"").decode("latin-1")
    if token and not (isinstance(token, str) and _is_token(token := token.strip())):
        raise InvalidArgumentError(f"the {what} must be 1 to 1024 printable ASCII characters")
    return token or None


def _is_token(text: str) -> bool:
    return 0 < len(text) <= 1024 and text.isascii() and text.isprintable()


def _read(variable: str) -> bytes | None:
    if not (path := os.environ.get(variable)):
        return None
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1).removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        # It may hold the secret itself, by mistake.
        shown = f" ({path:.200})" if os.path.isdir(os.path.dirname(path)) else ""
        raise InvalidArgumentError(
            f"cannot read {variable}{shown}: {error.strerror}; give it the path of a file"
        ) from None
    if not content.strip() or len(content) > MAX_FILE_BYTES:
        raise InvalidArgumentError(f"{variable} ({path}) is empty or over 1 MiB; name the right file")
    return content


def _check_tls_files(security: Security) -> None:
    """gRPC would report a bad file only as a failure to connect. The contexts are kept, as the files may change."""
    try:
        _ = security.client_context, security.server_context
    except OSError as error:
        raise InvalidArgumentError(
            f"the TLS files cannot be used ({error}); give PEM files, with an unencrypted key that fits the certificate"
        ) from None
