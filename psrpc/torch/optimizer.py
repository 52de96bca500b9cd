"""An optimizer under which rows behave like any other parameter."""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import distributed, nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.nn.parallel import DistributedDataParallel

from psrpc.client.blocking import Table
from psrpc.errors import InvalidArgumentError
from psrpc.kernels.keys import all_finite
from psrpc.torch.compiler import outside_compiler
from psrpc.torch.embedding import _Module
from psrpc.torch.gradients import Gradient, Part, Proxy, Rows, joined
from psrpc.torch.joining import Shadow, join_with
from psrpc.torch.meetings import Call, Meeting, meet
from psrpc.torch.members import Member, dense_parameters, find_members
from psrpc.torch.parameters import Parameters
from psrpc.torch.private import Passes
from psrpc.torch.ranks import Ranks, norm
from psrpc.torch.updates import Updater, no_rows

log = logging.getLogger(__name__)


class _Recorded:
    """What one backward pass has found. `Passes` holds it weakly, so a plain list would not do."""

    def __init__(self) -> None:
        self.parts: list[tuple[Gradient, Part]] = []


class Optimizer(torch.optim.Optimizer, Joinable):
    """Steps the tables of `model`, its `Parameters`, and the optimizer `dense`, when `step` is called.

    `param_groups` has the groups of `dense`, then one for each table, whose "lr" reaches the servers.
    With a default process group, every rank makes one, and the tables' gradients are averaged over the ranks.
    """

    def __init__(self, model: nn.Module, dense: torch.optim.Optimizer | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise InvalidArgumentError(f"pass the model itself, not {type(model).__name__}")
        if isinstance(dense, Optimizer) or not isinstance(dense, torch.optim.Optimizer | None):
            raise InvalidArgumentError(
                f"dense must be one of PyTorch's optimizers, not {type(dense).__name__}"
            )
        if isinstance(dense, torch.optim.LBFGS):
            raise InvalidArgumentError(
                "LBFGS would have to step the rows many times; use another dense optimizer"
            )
        self._dense, self._first_groups = dense, len(dense.param_groups) if dense else 0
        self._members = find_members(model, dense)
        self._gradients = [each.source for each in self._members if isinstance(each.source, Gradient)]
        self._parameters = [each.source for each in self._members if isinstance(each.source, Parameters)]
        self._device = next(model.parameters()).device
        # A GradScaler looks only at gradients. Through this tensor's it learns of every rank's overflows.
        self._overflow_signal = torch.empty(0, device=self._device)
        self._members[0].group["params"].append(self._overflow_signal)
        super().__init__([each.group for each in self._members], {})
        Joinable.__init__(self)
        if dense:
            self.defaults, self.state = dense.defaults, dense.state
            dense.register_load_state_dict_post_hook(lambda _: setattr(self, "state", dense.state))
        self._ranks = Ranks()
        self._passes: Passes[_Recorded] = Passes()
        self._norms: dict[float, dict[Any, float]] = {}
        self._shadow = Shadow(self._follow, self._pull_parameters)
        self._counts_joined = True
        wrappers = [each for each in model.modules() if isinstance(each, DistributedDataParallel)]
        self._averaged = {id(parameter) for each in wrappers for parameter in each.parameters()}
        for wrapper in wrappers:
            join_with(wrapper, self)
        for gradient in self._gradients:
            gradient.misses_join = self._ranks.size > 1 and not wrappers
        self._take_over(model)
        if self._ranks.size > 1 and (not wrappers or any(each.find_unused_parameters for each in wrappers)):
            # A pass may use no table on this rank, and DDP would still write the anchors' gradients.
            for parameter in model.parameters():
                if parameter.requires_grad and parameter.numel():
                    parameter.register_post_accumulate_grad_hook(lambda _: self._record(None))  # type: ignore[no-untyped-call]
        self._show_overflow_signal()

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Those of `dense` are shared with it. Any that it gains come last, since schedulers go by position."""
        dense, first = self._dense.param_groups if self._dense else [], self._first_groups
        return [*dense[:first], *(each.group for each in self._members), *dense[first:]]

    @param_groups.setter
    def param_groups(self, _: list[dict[str, Any]]) -> None:
        """The base class starts by emptying them."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step every table and `dense`. If any gradient on any rank is not finite, nothing steps."""
        return outside_compiler(self._step, closure)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for gradient in self._gradients:
            gradient.anchor.grad = None
            gradient.clear()
        for parameter in self._held():
            parameter.grad = (
                None if set_to_none or parameter.grad is None else parameter.grad.detach().zero_()
            )
        if self._dense:
            self._dense.zero_grad(set_to_none)

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> torch.Tensor:
        """As `nn.utils.clip_grad_norm_`, on the dense and the tables' gradients together. Returns their norm."""
        return outside_compiler(self._clip, max_norm, norm_type, error_if_nonfinite)

    @torch.no_grad()
    def _clip(self, max_norm: float, norm_type: float, error_if_nonfinite: bool) -> torch.Tensor:
        order, dense = _checked_order(norm_type), self._dense_grads()
        own = self._numbers([torch.linalg.vector_norm(_values(grad), order) for grad in dense])
        meeting = self._meet(Call.CLIP, [order, norm(own, order)])
        total = norm([meeting.numbers[1], *self._table_norms(meeting)], order)
        if error_if_nonfinite and not math.isfinite(total):
            raise RuntimeError(f"the gradients' norm is {total}, so they cannot be clipped")
        if not (factor := float(max_norm) / (total + 1e-6)) >= 1:
            for grad in (*dense, *self._held_grads()):
                grad.mul_(factor)
            for gradient in self._gradients:
                gradient.scale(factor)
        return torch.tensor(total, dtype=self._dtype(), device=self._device)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group to `dense`."""
        if any(param_group is each.group for each in self._members):
            return
        if not self._dense:
            raise InvalidArgumentError("only a dense optimizer takes more parameters; pass one to Optimizer")
        self._dense.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """That of `dense`, and the tables' groups. The rows' state is on the servers: see `psrpc.torch.save`."""
        saved = self._dense.state_dict() if self._dense else {"state": {}, "param_groups": []}
        return {**saved, "tables": [{**each.group, "params": []} for each in self._members]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = dict(state_dict)
        groups = saved.pop("tables", ())
        if len(groups) != len(self._members):
            raise InvalidArgumentError(
                f"the state is of an optimizer with {len(groups)} tables, and this one has {len(self._members)}"
            )
        if self._dense:
            self._dense.load_state_dict(saved)
        elif saved["param_groups"]:
            raise InvalidArgumentError("the state has a dense optimizer's, and this optimizer was given none")
        for member, group in zip(self._members, groups, strict=True):
            member.group.update({key: group[key] for key in group if key not in ("params", "table")})

    def join_hook(self, **kwargs: Any) -> JoinHook:
        self._counts_joined = kwargs.get("divide_by_initial_world_size", True)
        for gradient in self._gradients:
            gradient.misses_join = False
        self._current_ranks()
        return self._shadow

    @property
    def join_device(self) -> torch.device:
        return self._device

    @property
    def join_process_group(self) -> Any:
        return distributed.group.WORLD

    def _take_over(self, model: nn.Module) -> None:
        """From now on backward passes push nothing, for as long as the model lives."""
        recorders = {each.table: partial(self._record, each.source) for each in self._members}
        for table, updater, source, _ in self._members:
            updater.recorders[table] = recorders[table]
            updater.rates.pop(table._table.id, None)
            if isinstance(source, Gradient):
                source.norm, source.on_change = self._norm_of, self._norms.clear
        for owner in (*model.modules(), *self._parameters):
            if isinstance(owner, _Module | Parameters):
                owner._recorder = recorders[owner.table]

    def _show_overflow_signal(self) -> None:
        if self._overflow_signal.grad is None:
            self._overflow_signal.grad = proxy = Proxy.of(self._overflow_signal)
            proxy.has_overflow = lambda: (
                self._meet(Call.UNSCALE, has_overflow=self._has_overflow()).has_overflow
            )

    def _record(self, source: Gradient | Parameters | None, part: Part | None = None) -> None:
        recorded = self._passes.current(self._begin_pass, self._end_pass)
        if part and isinstance(source, Gradient):
            recorded.parts.append((source, part))

    def _begin_pass(self) -> _Recorded:
        for gradient in self._gradients:
            gradient.notice_clearing()
        return _Recorded()

    def _end_pass(self, recorded: _Recorded) -> None:
        for gradient, part in recorded.parts:
            gradient.add(part)
        for gradient in self._gradients:  # Even the unused, so that every rank has the same.
            gradient.show()
        self._show_overflow_signal()
        self._norms.clear()

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        rates = [float(each.group["lr"]) for each in self._members]
        meeting = self._meet(Call.STEP, rates, self._has_overflow())
        if meeting.has_overflow:
            log.warning("skipped a step, since a gradient holds NaN or infinity")
            return loss
        waits = self._push(meeting)
        shown = [gradient for gradient in self._gradients if gradient.anchor.grad is not None]
        try:
            for gradient in shown:  # `dense` may hold the anchors, and would spend time on each.
                gradient.anchor.grad, gradient.has_stepped = None, True
            if self._dense:
                self._dense.step()
        finally:
            for gradient in shown:
                gradient.show()
            for wait in waits:
                wait()
        return loss

    def _push(self, meeting: Meeting) -> list[Callable[[], None]]:
        """Send this rank's share of a step. Returns what waits for it."""
        pushes: dict[Updater, dict[Table, Rows]] = {each.updater: {} for each in self._members}
        rates: dict[Updater, dict[Table, float]] = {updater: {} for updater in pushes}
        for member, rate in zip(self._members, meeting.numbers, strict=False):
            table, updater, factor = member.table, member.updater, 1 / meeting.divisor
            if not table._spec.optimizer:
                factor *= rate
            elif isinstance(member.source, Parameters) or member.source.anchor.requires_grad:
                rates[updater][table] = rate  # A frozen table may be another job's.
            if table._spec.reduce == "mean" and self._ranks.world:  # The servers will divide too.
                factor *= updater.ps.workers or 1
            if rows := self._rows(member, meeting):
                pushes[updater][table] = rows if factor == 1 else (rows[0], rows[1] * factor)
            elif table._spec.clocked:
                pushes[updater][table] = no_rows(table)
        return [
            updater.send(
                pushes[updater],
                [p for p in self._parameters if p in updater.parameters],
                rates[updater],
                # A loop that prefetches goes on meanwhile. Its next lookup comes behind the push anyway.
                wait=not updater.pulls.is_ahead,
            )
            for updater in pushes
        ]

    def _rows(self, member: Member, meeting: Meeting) -> Rows | None:
        """This rank's term of the sum over ranks."""
        if self._ranks.rank not in meeting.active:
            return None
        if isinstance(member.source, Gradient):
            return member.source.rows()
        if member.source not in member.updater.parameters:  # It has been closed.
            return None
        # What DistributedDataParallel has averaged is the same on every active rank, so one sends it for all.
        weight = meeting.divisor if self._ranks.rank == meeting.active[0] else 0
        part = member.source._gradients(lambda parameter: weight if id(parameter) in self._averaged else 1)
        return joined([part]) if part else None

    def _table_norms(self, meeting: Meeting) -> list[float]:
        tables = [self._rows(each, meeting) or no_rows(each.table) for each in self._members]
        return [size / meeting.divisor for size in self._ranks.norms_of_sums(tables, meeting.numbers[0])]

    def _norm_of(self, gradient: Gradient, order: float, may_meet: bool) -> float:
        """For `nn.utils.clip_grad_norm_`, which asks for one table after another."""
        if self._ranks.size > 1 and not may_meet:  # One rank alone may be logging, and would wait for ever.
            warnings.warn(
                "over several ranks, grad.norm() leaves rows out; use optimizer.clip_grad_norm_", stacklevel=1
            )
            return 0
        for each in self._gradients:
            each.notice_clearing()
        if self._ranks.size > 1 and not self._averaged.issuperset(map(id, self._held())):
            raise InvalidArgumentError(
                "the gradients of a Parameters are not yet averaged over ranks; call optimizer.clip_grad_norm_"
            )
        if (norms := self._norms.get(order)) is None:
            found = self._table_norms(self._meet(Call.CLIP, [_checked_order(order)]))
            norms = self._norms[order] = {
                each.source: size for each, size in zip(self._members, found, strict=True)
            }
        return norms[gradient]

    @torch.no_grad()
    def _has_overflow(self) -> bool:
        for gradient in self._gradients:
            if (rows := gradient.rows()) and not all_finite.run(rows[1], rows[1].itemsize):
                return True
        grads = (*self._dense_grads(), *self._held_grads())
        sums = [_values(grad).sum(dtype=torch.float32 if grad.itemsize < 4 else None) for grad in grads]
        return not all(map(math.isfinite, self._numbers(sums)))

    def _numbers(self, scalars: list[torch.Tensor]) -> list[float]:
        """With one wait for the device."""
        return torch.stack([each.to(self._device) for each in scalars]).tolist() if scalars else []

    def _meet(self, call: Call, numbers: Sequence[float] = (), has_overflow: bool = False) -> Meeting:
        ranks = self._current_ranks()
        if call != Call.JOINED and ranks.world:
            Join.notify_join_context(self)
        # A step tells a rate for each table, and a clip tells two numbers.
        padding = [0.0] * (len(self._members) + 1 - len(numbers))
        return meet(ranks, call, [*numbers, *padding], has_overflow, self._counts_joined)

    def _follow(self) -> bool:
        """Take part in one call of the ranks that still have inputs. False once none has."""
        meeting = self._meet(Call.JOINED)
        if meeting.call == Call.CLIP:
            self._table_norms(meeting)
        elif meeting.call == Call.STEP and not meeting.has_overflow:
            for wait in self._push(meeting):
                wait()
        return meeting.call != Call.JOINED

    def _pull_parameters(self) -> None:
        for held in self._parameters:
            held.pull()

    def _current_ranks(self) -> Ranks:
        if not self._ranks.is_current:
            self._ranks = Ranks()
        return self._ranks

    def _dense_grads(self) -> list[torch.Tensor]:
        return [p.grad for p in dense_parameters(self._dense) if p.numel() and p.grad is not None]

    def _held(self) -> list[torch.Tensor]:
        return [parameter for held in self._parameters for parameter in held._tensors]

    def _held_grads(self) -> list[torch.Tensor]:
        return [parameter.grad for parameter in self._held() if parameter.grad is not None]

    def _dtype(self) -> torch.dtype:
        is_double = any(each.table.dtype == np.float64 for each in self._members)
        return torch.float64 if is_double else torch.float32


def _values(grad: torch.Tensor) -> torch.Tensor:
    """One or more real numbers with the same norms."""
    grad = grad.coalesce().values() if grad.is_sparse else grad
    if grad.is_complex():
        grad = grad.abs()
    return grad if grad.numel() else grad.new_zeros(1)


def _checked_order(norm_type: float) -> float:
    if not (order := float(norm_type)) > 0:
        raise InvalidArgumentError(f"norm_type must be above 0, not {norm_type!r}")
    return order
