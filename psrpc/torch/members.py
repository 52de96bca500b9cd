"""The tables that an `Optimizer` steps, and how it finds them in a model."""

from typing import Any, NamedTuple

import torch
from torch import nn

from psrpc.client.blocking import Table
from psrpc.errors import InvalidArgumentError
from psrpc.torch.embedding import _Module
from psrpc.torch.gradients import Gradient
from psrpc.torch.parameters import Parameters, parameters_of
from psrpc.torch.updates import Updater

_CYCLED = ("momentum", "betas")  # Some schedulers read these in every group.


class Member(NamedTuple):
    table: Table
    updater: Updater
    source: Gradient | Parameters
    """What holds the table's gradient."""
    group: dict[str, Any]
    """The table's entry in `param_groups`."""


def find_members(model: nn.Module, dense: torch.optim.Optimizer | None) -> list[Member]:
    """One for each table of the model's psrpc modules, then one for each of its `Parameters`."""
    in_dense = set(map(id, dense_parameters(dense)))
    cycled = {key: dense.defaults[key] for key in _CYCLED if dense and key in dense.defaults}
    members: dict[Table, Member] = {}

    def add(table: Table, updater: Updater, source: Gradient | Parameters, own: list[torch.Tensor]) -> None:
        rate = optimizer.lr if (optimizer := table._spec.optimizer) else 1.0
        group = {"params": own, "lr": rate, "table": table.name, **cycled}
        members[table] = Member(table, updater, source, group)

    modules = [module for module in model.modules() if isinstance(module, _Module)]
    trained = {module.table for module in modules if module.anchor.requires_grad}
    for module in modules:
        # Of a table's modules, the first that is not frozen shows the gradient.
        if module.table not in members and module.anchor.requires_grad == (module.table in trained):
            module._gradient = module._gradient or Gradient(module.anchor)  # Optimizers may share it.
            own: list[torch.Tensor] = [] if id(module.anchor) in in_dense else [module.anchor]
            add(module.table, module._updater, module._gradient, own)
    for held in parameters_of(model):
        if held.table in members or not in_dense.isdisjoint(map(id, held._tensors)):
            raise InvalidArgumentError(
                f"the parameters in table {held.table.name!r} would step twice; give them to one Parameters, "
                "and not to the dense optimizer"
            )
        add(held.table, held._updater, held, list(held._tensors))
    if not members:
        raise InvalidArgumentError(
            "the model has no psrpc.torch module, and no Parameters holds its parameters"
        )
    return list(members.values())


def dense_parameters(dense: torch.optim.Optimizer | None) -> list[torch.Tensor]:
    return [each for group in dense.param_groups for each in group["params"]] if dense else []
