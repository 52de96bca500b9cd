"""PyTorch modules whose weights live on the servers. Only the names here are public.

Start at `embedding.py` for the forward pass, then `optimizer.py` for the step. `updates.py` sends the pushes of
both an `Optimizer` and a plain backward pass. `resume.py` has `save` and `load`.
"""

try:
    import torch as _  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "psrpc.torch needs PyTorch; install it with `pip install 'psrpc[torch]'`", name="torch"
    ) from None

from psrpc.torch.collection import EmbeddingBagCollection
from psrpc.torch.embedding import Embedding, EmbeddingBag, lookup, prefetch
from psrpc.torch.local import to_local
from psrpc.torch.optimizer import Optimizer
from psrpc.torch.parameters import Parameters
from psrpc.torch.resume import load, save
from psrpc.torch.updates import step

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "Optimizer",
    "Parameters",
    "load",
    "lookup",
    "prefetch",
    "save",
    "step",
    "to_local",
]
