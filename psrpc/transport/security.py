"""The tokens and the TLS settings, which hold for every service and lane, and which follow their files."""

import asyncio
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import grpc

from psrpc.errors import InvalidArgumentError, PermissionDeniedError
from psrpc.transport.certificates import Certificates, TlsFiles
from psrpc.transport.secret_file import SecretFile
from psrpc.transport.settings import flag
from psrpc.transport.tokens import Metadata, Tokens, parse_file, parse_token

RENEW_S = 1.0
WRONG_TOKEN = "the cluster's token is missing or wrong; set PSRPC_TOKEN or PSRPC_TOKEN_FILE"
_TOKEN, _READ_TOKEN = "token", "read token"

log = logging.getLogger(__name__)
_in_use: "weakref.WeakValueDictionary[object, Security]" = weakref.WeakValueDictionary()
"""Shared by settings, so that a later `connect()` still has a replaced token and the last good files."""


class Security:
    """A thread of its own replaces `certificates` and the tokens, each whole. So look them up at each use.

    Args:
        token, read_token: Each is the token itself, or its file. A service admits readers with `read_token`.
            A client presents it if it has no other.
        server_name: The name to expect in every peer's certificate, in place of its address.
    """

    def __init__(
        self,
        token: str | SecretFile | None = None,
        read_token: str | SecretFile | None = None,
        tls: TlsFiles | None = None,
        mutual: bool = False,
        server_name: str | None = None,
        insecure: bool = False,
    ) -> None:
        self.mutual, self.server_name, self.insecure = mutual, server_name, insecure
        self.certificates = Certificates(tls, mutual) if tls else None
        sources = {_TOKEN: token, _READ_TOKEN: read_token}
        self._tokens = {what: Tokens(_read_tokens(source, what)) for what, source in sources.items()}
        self._token_files = {
            what: source
            for what, source in sources.items()
            if isinstance(source, SecretFile) and source.can_be_read_again
        }
        self._retirements = 0
        self._problems: dict[str, str] = {}
        self._renewing = threading.Lock()
        if tls or self._token_files:
            renew = weakref.WeakMethod(self.renew)
            threading.Thread(target=_keep_calling, args=(renew,), name="psrpc-renewal", daemon=True).start()

    @classmethod
    def from_environment(cls, token: str | None = None) -> "Security":
        tls = TlsFiles(*(SecretFile.named_by(f"PSRPC_TLS_{name}") for name in ("CA", "CERT", "KEY")))
        mutual, server_name = flag("PSRPC_TLS_MUTUAL"), os.environ.get("PSRPC_TLS_SERVER_NAME") or None
        if bool(tls.certificate) != bool(tls.key):
            raise InvalidArgumentError("--tls-cert and --tls-key (PSRPC_TLS_CERT, PSRPC_TLS_KEY) go together")
        if mutual and not all(tls):
            raise InvalidArgumentError("mutual TLS needs --tls-ca, --tls-cert and --tls-key")
        if server_name and not any(tls):
            raise InvalidArgumentError("--tls-server-name does not turn TLS on; give --tls-ca too")
        settings = (
            parse_token(token, _TOKEN) if token else _token_source("PSRPC_TOKEN"),
            _token_source("PSRPC_READ_TOKEN"),
            tls if any(tls) else None,
            mutual,
            server_name,
            flag("PSRPC_INSECURE"),
        )
        if security := _in_use.get(settings):
            security.renew()
        else:
            security = _in_use[settings] = cls(*settings)
        return security

    @property
    def token(self) -> str | None:
        return next(iter(self._tokens[_TOKEN].given), None)

    @property
    def uses_tls(self) -> bool:
        return self.certificates is not None

    @property
    def may_listen_anywhere(self) -> bool:
        return bool(self.token or self.mutual or self.insecure)

    @property
    def metadata(self) -> Metadata:
        return self._tokens[_TOKEN].metadata or self._tokens[_READ_TOKEN].metadata

    def is_read_token(self, metadata: Iterable[Any] | None) -> bool:
        """Whether a call may only read. It raises if the call may do nothing."""
        if not self.token or self._tokens[_TOKEN].admit(metadata or ()):
            return False
        if self._tokens[_READ_TOKEN].admit(metadata or ()):
            return True
        raise PermissionDeniedError(WRONG_TOKEN)

    def check_for_service(self) -> None:
        writers, readers = self._tokens[_TOKEN].all, self._tokens[_READ_TOKEN].all
        if readers and (not writers or set(writers) & set(readers)):
            raise InvalidArgumentError(
                "the read token (PSRPC_READ_TOKEN or --read-token-file) would let its holders write; "
                "set a different one as the cluster's token too (PSRPC_TOKEN or --token-file)"
            )

    def server_credentials(self) -> grpc.ServerCredentials:
        served = self.certificates
        assert served

        def renewed() -> Any:
            """gRPC asks before each handshake. None is no change."""
            nonlocal served
            if (latest := self.certificates) is served or not latest:
                return None
            served = latest
            return latest.server_configuration()

        return grpc.dynamic_ssl_server_credentials(served.server_configuration(), renewed, self.mutual)

    async def on_each_retirement(self, callback: Callable[[], object]) -> None:
        """Call back soon after a token has stopped being good. It never returns."""
        seen = self._retirements
        while self._token_files:
            await asyncio.sleep(RENEW_S / 4)
            if seen != (seen := self._retirements):
                callback()
        await asyncio.Future()

    def renew(self) -> None:
        """Take up the files that have changed. A file that cannot be used changes nothing."""
        with self._renewing:
            self._try("TLS files", self._renew_certificates)
            for what, file in self._token_files.items():
                self._try(what, partial(self._renew_tokens, what, file))
                self._set_tokens(what, self._tokens[what].given)  # A grace ends even if the file is bad.

    def _try(self, what: str, renew: Callable[[], None]) -> None:
        try:
            renew()
            self._problems.pop(what, None)
        except InvalidArgumentError as error:
            if self._problems.get(what) != str(error):
                log.warning("keeping the earlier %s: %s", what, error)
            self._problems[what] = str(error)

    def _renew_certificates(self) -> None:
        if (old := self.certificates) and old.files.read() != old.content:
            self.certificates = Certificates(old.files, self.mutual)
            log.info("took up new TLS files")

    def _renew_tokens(self, what: str, file: SecretFile) -> None:
        if (given := _read_tokens(file, what)) != self._tokens[what].given:
            if set(given) & set(self._tokens[_READ_TOKEN if what == _TOKEN else _TOKEN].all):
                raise InvalidArgumentError("the read token would let its holders write; make the two differ")
            self._set_tokens(what, given)
            log.info("took up a new %s file", what)

    def _set_tokens(self, what: str, given: tuple[str, ...]) -> None:
        old = self._tokens[what]
        self._tokens[what] = new = old.renewed(given, time.monotonic())
        if set(old.all) - set(new.all):
            self._retirements += 1
            log.info("retired an earlier %s", what)


def _token_source(variable: str) -> str | SecretFile | None:
    return os.environ.get(variable) or SecretFile.named_by(f"{variable}_FILE")


def _read_tokens(source: str | SecretFile | None, what: str) -> tuple[str, ...]:
    if isinstance(source, SecretFile):
        return parse_file(source.read(), what)
    return (parse_token(source, what),) if source else ()


def _keep_calling(method: "weakref.WeakMethod[Callable[[], None]]") -> None:
    """Until the method's object is gone. It has its own thread, since reading a mounted volume may hang."""
    while True:
        time.sleep(RENEW_S)
        if not (call := method()):
            return
        call()
        del call


os.register_at_fork(after_in_child=_in_use.clear)  # A child has none of their threads.
