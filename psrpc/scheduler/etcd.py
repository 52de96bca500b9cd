"""Blocking calls to whichever member of an etcd cluster answers.

They go through aetcd's stubs. Its `Client` has no TLS, and takes only one address.
"""

import math
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from psrpc.errors import Error, InvalidArgumentError, PermissionDeniedError, UnavailableError
from psrpc.protocol.cluster.election import Entry, Transaction
from psrpc.transport import addresses
from psrpc.transport.grpc.options import CHANNEL_OPTIONS
from psrpc.transport.secret_file import SecretFile

try:
    from aetcd import rpc
except ImportError:
    raise InvalidArgumentError("--etcd needs a client for it; run: pip install 'psrpc[etcd]'") from None

DEFAULT_PORT = 2379
FIRST_ATTEMPT_S = 0.4
"""A frozen member must not use up a lease. Each round of the members doubles it."""
PAUSE_S = 0.05
GREETING_S = 60.0
_OPTIONS = CHANNEL_OPTIONS | {
    "grpc.keepalive_time_ms": 10_000,  # etcd hangs up on more pings than one in 5 s.
    "grpc.max_receive_message_length": -1,
    "grpc.client_idle_timeout_ms": 2**31 - 1,
}
_NEEDS_QUORUM = (("hasleader", "true"),)
"""A member that is cut off then says so at once."""
_STALE_TOKEN = ("invalid auth token", "revision of auth store is old", "revision in header is old")


@dataclass(frozen=True)
class EtcdSettings:
    urls: str
    prefix: str
    ca: Path | None = None
    certificate: Path | None = None
    key: Path | None = None
    user: str | None = None
    password_file: Path | None = None


class LeaseEndedError(UnavailableError):
    """etcd no longer has the lease."""


class Etcd:
    """Any thread may use it. Files are read again when a connection fails or a token ends, so they can be renewed."""

    def __init__(self, settings: EtcdSettings) -> None:
        self.name = f"etcd at {settings.urls}"
        self._settings = settings
        self._prefix = f"{settings.prefix.rstrip('/')}/"
        self._uses_tls, self.members = _parse(settings)
        self._member = 0
        self._token: tuple[tuple[str, str], ...] | None = None if settings.user else ()
        if bool(settings.user) != bool(settings.password_file):
            raise InvalidArgumentError("--etcd-user and --etcd-password-file go together")
        if bool(settings.certificate) != bool(settings.key):
            raise InvalidArgumentError("--etcd-cert and --etcd-key go together")
        if self._uses_tls:
            _check_tls_files(settings)
        self._connect(self._read_tls_files())

    def transact(self, wanted: Transaction, deadline_s: float) -> dict[str, Entry]:
        def key(name: str) -> bytes:
            return (self._prefix + name).encode() if name else b""

        reads = [{"request_range": {"key": key(a), "range_end": key(b)}} for a, b in wanted.reads]
        writes = [
            {"request_put": {"key": key(name), "value": value, "lease": wanted.lease}}
            for name, value in wanted.puts.items()
        ] + [{"request_delete_range": {"key": key(a), "range_end": key(b)}} for a, b in wanted.deletes]
        conditions = [
            {"key": key(name), "target": target, f"{target.lower()}_revision": revision}
            for target, revisions in (("CREATE", wanted.created), ("MOD", wanted.modified))
            for name, revision in revisions.items()
        ]
        request = rpc.TxnRequest(compare=conditions, success=writes + reads, failure=reads)
        response = self._call(lambda channel, **how: rpc.KVStub(channel).Txn(request, **how), deadline_s)
        return {
            found.key.decode(errors="replace").removeprefix(self._prefix): Entry(
                found.value, found.create_revision, found.mod_revision, found.lease
            )
            for each in response.responses
            for found in each.response_range.kvs
        }

    def grant(self, ttl_s: int, deadline_s: float) -> int:
        request = rpc.LeaseGrantRequest(TTL=ttl_s)
        return int(self._call(lambda to, **how: rpc.LeaseStub(to).LeaseGrant(request, **how), deadline_s).ID)

    def renew(self, lease: int, deadline_s: float) -> float:
        """Returns the time until which the lease is sure to last."""

        def renew(channel: grpc.Channel, **how: Any) -> float:
            sent_s, request = time.monotonic(), rpc.LeaseKeepAliveRequest(ID=lease)
            answers = rpc.LeaseStub(channel).LeaseKeepAlive(iter([request]), **how)
            if (ttl_s := max((answer.TTL for answer in answers), default=0)) <= 0:
                raise LeaseEndedError("its lease in etcd has ended")
            return sent_s + float(ttl_s)

        return float(self._call(renew, deadline_s))

    def revoke(self, lease: int, deadline_s: float) -> None:
        request = rpc.LeaseRevokeRequest(ID=lease)
        self._call(lambda channel, **how: rpc.LeaseStub(channel).LeaseRevoke(request, **how), deadline_s)

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()

    def _call(self, method: Callable[..., Any], deadline_s: float) -> Any:
        """Try the members in turn. Every call here is safe to repeat."""
        errors: dict[str, Error] = {}
        attempts = 0
        while True:
            rounds, turn = divmod(attempts, len(self.members))
            member = self.members[at := self._member]
            timeout_s = min(math.ldexp(FIRST_ATTEMPT_S, min(rounds, 3)), deadline_s - time.monotonic())
            if errors and timeout_s < PAUSE_S:
                causes = "; ".join(f"{name} {error}" for name, error in errors.items())
                raise UnavailableError(f"etcd has no quorum, or is out of reach ({causes})")
            try:
                channel = self._channels[member]
                return method(channel, timeout=max(timeout_s, PAUSE_S), metadata=self._metadata(channel))
            except grpc.RpcError as failure:
                errors[member] = self._judge(failure, member)
            # The others may have certificates that are in order.
            if len(errors) == len(self.members) and all(
                isinstance(e, PermissionDeniedError) for e in errors.values()
            ):
                raise errors[member]
            self._member, attempts = (at + 1) % len(self.members), attempts + 1
            if turn == len(self.members) - 1:
                time.sleep(PAUSE_S)

    def _judge(self, failure: grpc.RpcError, member: str) -> Error:
        """Raises if another attempt would fail too."""
        code, details = failure.code(), (failure.details() or "").removeprefix("etcdserver: ")
        if details.endswith("lease not found"):
            raise LeaseEndedError("its lease in etcd has ended") from None
        if "database space exceeded" in details:
            raise UnavailableError(
                "etcd is full; compact and defragment it, disarm its alarm, and give it --auto-compaction-retention"
            ) from None
        if self._token and details in _STALE_TOKEN:
            self._token = None
        elif code is grpc.StatusCode.PERMISSION_DENIED or details.startswith(("authentication", "user name")):
            raise PermissionDeniedError(
                f"{self.name} answered: {details}; check --etcd-user and --etcd-password-file, and that the "
                f"user may read and write the keys under {self._prefix}"
            ) from None
        elif details.startswith("failed to connect"):
            if self._uses_tls and self._tls_files != (renewed := self._read_tls_files()):
                # The old channels are not closed, since another thread may be using one.
                self._connect(renewed)
            details = details.rpartition("last error: ")[2]
            if "CERTIFICATE" in details or "verification" in details.lower() or "WRONG_VERSION" in details:
                return PermissionDeniedError(
                    f"TLS with etcd at {member} failed ({details}); check its URL and --etcd-ca"
                )
            if any(sign in details for sign in ("closed", "reset", "Broken pipe", "TSI_")):
                details += "; if it lasts, check its URL's scheme, --etcd-cert and --etcd-key"
        is_late = code is grpc.StatusCode.DEADLINE_EXCEEDED
        return UnavailableError("did not answer in time" if is_late else f"said: {details}")

    def _connect(self, tls_files: list[bytes | None]) -> None:
        """To every member now, since the machine that is lost with one may have had the name server too."""
        options, credentials = [*_OPTIONS.items()], grpc.ssl_channel_credentials(*tls_files)
        self._tls_files = tls_files
        self._channels = {
            member: grpc.secure_channel(f"dns:///{member}", credentials, options)
            if self._uses_tls
            else grpc.insecure_channel(f"dns:///{member}", options)
            for member in self.members
        }
        self._greetings = [
            rpc.MaintenanceStub(channel).Status.future(
                rpc.StatusRequest(), timeout=GREETING_S, wait_for_ready=True
            )
            for channel in self._channels.values()
        ]

    def _read_tls_files(self) -> list[bytes | None]:
        given = self._settings
        paths = {"--etcd-ca": given.ca, "--etcd-key": given.key, "--etcd-cert": given.certificate}
        return [_read(flag, path) if path else None for flag, path in paths.items()]

    def _metadata(self, channel: grpc.Channel) -> tuple[tuple[str, str], ...]:
        if (token := self._token) is None:
            assert self._settings.password_file
            content = _read("--etcd-password-file", self._settings.password_file)
            password = content.decode(errors="replace").rstrip("\r\n")
            request = rpc.AuthenticateRequest(name=self._settings.user, password=password)
            # Checking a password is slow by design.
            answer = rpc.AuthStub(channel).Authenticate(
                request, timeout=3 * FIRST_ATTEMPT_S, metadata=_NEEDS_QUORUM
            )
            token = self._token = (("token", answer.token),)
        return token + _NEEDS_QUORUM


def _parse(settings: EtcdSettings) -> tuple[bool, list[str]]:
    """Whether to use TLS, and the members. With no scheme, the TLS flags decide."""
    has_files = bool(settings.ca or settings.certificate)
    schemes, members = set(), []
    for url in filter(None, map(str.strip, settings.urls.split(","))):
        scheme, _, address = url.rstrip("/").rpartition("://")
        if "@" in address:
            raise InvalidArgumentError("--etcd takes no password; give --etcd-user and --etcd-password-file")
        schemes.add(scheme.lower() or ("https" if has_files else "http"))
        members.append(addresses.join(*addresses.split(address, DEFAULT_PORT)))
    if schemes not in ({"http"}, {"https"}):
        raise InvalidArgumentError(
            f"--etcd takes URLs such as http://127.0.0.1:2379, all http or all https, not {settings.urls!r:.200}"
        )
    if has_files and schemes == {"http"}:
        raise InvalidArgumentError("--etcd-ca and --etcd-cert need https URLs in --etcd")
    return schemes == {"https"}, list(dict.fromkeys(members))


def _check_tls_files(settings: EtcdSettings) -> None:
    """gRPC would report a bad file only as a failure to connect."""
    try:
        context = ssl.create_default_context(cafile=settings.ca)
        if settings.certificate:
            context.load_cert_chain(settings.certificate, settings.key, password=b"")
    except OSError as error:
        raise InvalidArgumentError(
            f"etcd's TLS files cannot be used ({error}); give --etcd-ca, --etcd-cert and --etcd-key PEM files, "
            "with an unencrypted key that fits the certificate"
        ) from None


def _read(flag: str, path: Path) -> bytes:
    return SecretFile(flag, str(path), str(path)).read()
