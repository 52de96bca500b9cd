"""Copies between the client's arrays and a module's device.

CUDA copies run on streams of their own, beside the model's kernels. Their pinned buffers come from PyTorch's
caching host allocator, which reuses each one once its copy has ended.
"""

from functools import cache

import torch

from psrpc.client.blocking import Table
from psrpc.errors import InvalidArgumentError
from psrpc.protocol.wire.operation import Array

_DTYPES = {"f": torch.float32, "d": torch.float64}


def dtype_of(table: Table) -> torch.dtype:
    if table.dtype.char not in _DTYPES:
        raise InvalidArgumentError(
            f"table {table.name!r} is {table.dtype}; a module needs float32 or float64"
        )
    return _DTYPES[table.dtype.char]


def upload(rows: Array, device: torch.device) -> torch.Tensor:
    """On the CPU the result shares its memory with `rows`."""
    host = torch.from_numpy(rows)
    if device.type != "cuda":
        return host if device.type == "cpu" else host.to(device)
    model, copies = torch.cuda.current_stream(device), _stream(device, "up")
    with torch.cuda.stream(copies):
        moved = host.pin_memory().to(device, non_blocking=True)
    model.wait_stream(copies)
    moved.record_stream(model)
    return moved


class Download:
    """A contiguous copy of a tensor, on its way to the host. The tensor may change at once."""

    def __init__(self, tensor: torch.Tensor, dtype: torch.dtype) -> None:
        own = tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
        self._arrival: torch.cuda.Event | None = None
        if not own.is_cuda:
            self._host = own.cpu()
            return
        copies = _stream(own.device, "down")
        copies.wait_stream(torch.cuda.current_stream(own.device))
        with torch.cuda.stream(copies):
            self._host = torch.empty(own.shape, dtype=dtype, pin_memory=True).copy_(own, non_blocking=True)
        own.record_stream(copies)
        self._arrival = copies.record_event()

    def result(self) -> Array:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._host.numpy()


@cache
def _stream(device: torch.device, direction: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
