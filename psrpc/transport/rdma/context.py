"""This process's UCX: finding it, configuring it, and saying what is missing."""

import ctypes
import fnmatch
import glob
import os
import re
import threading
from functools import cache
from typing import Any

from psrpc.transport.lane import LaneRefusedError
from psrpc.transport.rdma import libucp

OLDEST_VERSION = 1, 14
"""Debian 12's 1.13 aborts on software RoCE."""
EAGER_BYTES = 2**14
"""A shorter message is copied through UCX's own buffers. The receiver's device reads a longer one in place."""

_DEVICES = "/dev/infiniband/uverbs*"
_INSTALL = (
    "install UCX {}.{} or later with verbs (`conda install -c conda-forge ucx`, or your network vendor's package)"
).format(*OLDEST_VERSION)

# A UCX_* variable outranks each default below.
_LIBRARY_DEFAULTS = {
    "UCX_DEBUG_SIGNO": "0",  # Or it would take SIGHUP from the program.
    "UCX_ERROR_SIGNALS": "",  # And SIGSEGV from faulthandler.
    "UCX_LOG_FILE": "stderr",
    "UCX_LOG_LEVEL": "error",  # It warns of each message that a closed lane leaves unread.
}
_CONTEXT_DEFAULTS = {
    "TLS": "rc",  # UCX's transports. Its TCP would listen on every interface, and is slower than the tcp lane.
    "RNDV_THRESH": str(EAGER_BYTES),
    "ZCOPY_THRESH": str(EAGER_BYTES),
    "RCACHE_ENABLE": "n",  # The pool does that job, without patching this process's mmap.
    "KEEPALIVE_INTERVAL": "inf",  # The socket does that job.
    "IB_RX_QUEUE_LEN": "256",  # The queues of a worker serve one peer, and not thousands.
    "IB_TX_BUFS_GROW": "64",
}

_opening = threading.Lock()


class UcxError(ConnectionError):
    """A call or a transfer has failed."""


class Context:
    def __init__(self) -> None:
        if "UCX_TLS" not in os.environ and not glob.glob(_DEVICES):
            raise LaneRefusedError(
                f"the rdma lane needs an InfiniBand or RoCE device, and there is no {_DEVICES}; "
                f"load its driver or pass it to the container, and {_INSTALL}"
            )
        self.library = library = _load()
        self.handle, config = ctypes.c_void_p(), ctypes.c_void_p()
        try:
            self.check(library.ucp_config_read(None, None, config), "read its UCX_* variables")
            for name, value in _CONTEXT_DEFAULTS.items():
                # Each transport has those.
                if not fnmatch.filter(os.environ, "UCX_" + name.replace("IB_", "*")):
                    library.ucp_config_modify(config, name.encode(), value.encode())
            features = libucp.FEATURE_TAG | libucp.FEATURE_WAKEUP
            parameters = libucp.ContextParameters(features=features, mt_workers_shared=1)
            status = library.ucp_init_version(*OLDEST_VERSION, parameters, config, self.handle)
            library.ucp_config_release(config)
            self.check(status, "open a device")
        except UcxError as error:
            raise LaneRefusedError(
                f"the rdma lane cannot start, since {error}; "
                f"check UCX_TLS and UCX_NET_DEVICES against `ucx_info -d`, or {_INSTALL}"
            ) from None

    def check(self, status: int, action: str) -> None:
        if status:
            raise UcxError(f"UCX could not {action} ({self.library.ucs_status_string(status).decode()})")


def context() -> Context:
    """The first call may take seconds. It raises LaneRefusedError if this machine lacks something."""
    with _opening:
        return _shared()


_shared = cache(Context)


def _load() -> Any:
    """UCX reads these settings as it loads, and only from the environment. Child processes do not inherit them."""
    added = {name: value for name, value in _LIBRARY_DEFAULTS.items() if name not in os.environ}
    os.environ.update(added)
    try:
        library = libucp.load()
    except (OSError, AttributeError) as error:
        raise LaneRefusedError(
            f"the rdma lane needs UCX ({error}); {_INSTALL}, and add its folder to LD_LIBRARY_PATH"
        ) from None
    finally:
        for name in added:
            del os.environ[name]
    version = library.ucp_get_version_string().decode()
    if tuple(map(int, re.findall(r"\d+", version))) < OLDEST_VERSION:
        raise LaneRefusedError(f"the rdma lane cannot use UCX {version}; {_INSTALL}")
    return library
