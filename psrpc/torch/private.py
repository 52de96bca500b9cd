"""Every private name of PyTorch's that psrpc uses. tests/torch/test_private.py checks each."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
"""What a GradScaler calls with a list of gradients, a flag to raise, and a factor."""
FOREACH = "_foreach_"
"""Starts the name of a function that does the same to a list of tensors."""

_T = TypeVar("_T")


class Passes(Generic[_T]):
    """A value for each backward pass that is running."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values: WeakValueDictionary[int, _T] = WeakValueDictionary()

    def current(self, begin: Callable[[], _T], end: Callable[[_T], None]) -> _T:
        """`end` runs when the pass has ended, after DistributedDataParallel has written its gradients."""
        task = torch._C._current_graph_task_id()
        with self._lock:
            if (value := self._values.get(task)) is None:
                # Only the callback holds the value, so a pass that fails takes it along.
                value = self._values[task] = begin()
                queue = torch.autograd.Variable._execution_engine.queue_callback
                queue(lambda: queue(lambda: end(value)))
            return value


def will_accumulate(node: Any) -> bool:
    """Whether the running pass adds to the `grad` of this node's parameter."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # `autograd.grad` asks for that gradient, and stores nothing.
        return False


def default_store() -> Any:
    """Where the ranks of the default process group have met."""
    return torch.distributed.distributed_c10d._get_default_store()


def is_in_join() -> bool:
    """Whether the running forward pass is that of a DistributedDataParallel which has been given to a `Join`.

    One that throws does not count, since no rank goes on once another has run out of inputs.
    """
    if (wrapper := DistributedDataParallel._active_ddp_module) is None:
        return False
    return wrapper._join_config.enable and not wrapper._join_config.throw_on_early_termination


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` has wrapped, or else `module`."""
    return dict(module.named_children()).get("_orig_mod", module)
