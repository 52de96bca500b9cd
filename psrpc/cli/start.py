"""`psrpc.start`, which turns a tracked program into `psrpc scheduler`, `psrpc server` or a worker."""

import os
import sys
from typing import TYPE_CHECKING

from psrpc.errors import Error
from psrpc.launch import dmlc
from psrpc.runtime.parent import GROUP_VARIABLE
from psrpc.transport import registry
from psrpc.transport.security import Security
from psrpc.transport.settings import flag

if TYPE_CHECKING:
    from psrpc.client.blocking import Client


def start(
    address: str | None = None,
    *,
    group: str = "default",
    transport: str = "auto",
    timeout_s: float = 60,
    token: str | None = None,
) -> "Client":
    """Play the role in DMLC_ROLE. Call it from the main thread. The arguments are those of `connect`.

    A scheduler or server serves until all the workers have closed, and then exits. A worker gets a client.
    """
    if (role := dmlc.role()) == "worker":
        from psrpc.client.blocking import connect

        transport = registry.on_one_host(transport) if flag("DMLC_LOCAL") else transport
        return connect(address, group=group, transport=transport, timeout_s=timeout_s, token=token)

    from psrpc.cli.main import main

    try:
        security = Security.from_environment(token)
        flags = (dmlc.scheduler_flags if role == "scheduler" else dmlc.server_flags)(address, security)
    except Error as error:
        sys.exit(f"Error: {error}")
    os.environ.update({GROUP_VARIABLE: group} | ({"PSRPC_TOKEN": token} if token else {}))
    main.main([role, *flags], "psrpc")
