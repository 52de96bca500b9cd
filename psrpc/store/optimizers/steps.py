"""Each built-in optimizer's step: a plain function, with the optimizer's `name`, that updates one record in place.

A step takes the row, its state (the other columns of layout.py, end to end), the gradient and the rate,
then any of the optimizer's parameters by name. Those come as float64; `real` rounds them to the table's
dtype, so that the loops stay in that dtype.
"""

import math
from collections.abc import Callable

from psrpc import optim
from psrpc.kernels.jit import Array, helper

Step = Callable[..., None]


@helper
def add(row: Array, state: Array, grad: Array, lr: float) -> None:
    for i in range(len(row)):
        row[i] += grad[i]


@helper
def sgd(row: Array, state: Array, grad: Array, lr: float) -> None:
    real = row.dtype.type
    for i in range(len(row)):
        row[i] -= real(lr) * grad[i]


@helper
def decayed_sgd(row: Array, state: Array, grad: Array, lr: float, weight_decay: float) -> None:
    real = row.dtype.type
    for i in range(len(row)):
        row[i] -= real(lr) * (grad[i] + real(weight_decay) * row[i])


@helper
def momentum_sgd(
    row: Array, state: Array, grad: Array, lr: float, momentum: float, weight_decay: float, nesterov: float
) -> None:
    real = row.dtype.type
    for i in range(len(row)):
        g = grad[i] + real(weight_decay) * row[i]
        velocity = real(momentum) * state[i] + g
        state[i] = velocity
        row[i] -= real(lr) * (g + real(momentum) * velocity if nesterov else velocity)


@helper
def adagrad(row: Array, state: Array, grad: Array, lr: float, weight_decay: float, eps: float) -> None:
    real = row.dtype.type
    for i in range(len(row)):
        g = grad[i] + real(weight_decay) * row[i]
        state[i] += g * g
        row[i] -= real(lr) * g / (math.sqrt(state[i]) + real(eps))


@helper
def rowwise_adagrad(
    row: Array, state: Array, grad: Array, lr: float, weight_decay: float, eps: float
) -> None:
    real = row.dtype.type
    squares = 0.0
    for i in range(len(row)):
        g = grad[i] + real(weight_decay) * row[i]
        squares += g * g
    state[0] += squares / len(row)
    rate = real(lr / (math.sqrt(state[0]) + eps))
    for i in range(len(row)):
        row[i] -= rate * (grad[i] + real(weight_decay) * row[i])


@helper
def rmsprop(
    row: Array,
    state: Array,
    grad: Array,
    lr: float,
    alpha: float,
    eps: float,
    weight_decay: float,
    momentum: float,
) -> None:
    real, velocity = row.dtype.type, state[len(row) :]
    for i in range(len(row)):
        g = grad[i] + real(weight_decay) * row[i]
        state[i] = real(alpha) * state[i] + real(1 - alpha) * g * g
        change = g / (math.sqrt(state[i]) + real(eps))
        if momentum:
            change += real(momentum) * velocity[i]
            velocity[i] = change
        row[i] -= real(lr) * change


@helper
def adam(
    row: Array,
    state: Array,
    grad: Array,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> None:
    real, mean, square = row.dtype.type, state, state[len(row) :]
    state[-1] += 1
    rate = real(lr / (1 - _power(beta1, int(state[-1]))))
    correction = real(1 / math.sqrt(1 - _power(beta2, int(state[-1]))))
    for i in range(len(row)):
        g = grad[i] + real(weight_decay) * row[i]
        mean[i] = real(beta1) * mean[i] + real(1 - beta1) * g
        square[i] = real(beta2) * square[i] + real(1 - beta2) * g * g
        row[i] -= rate * mean[i] / (math.sqrt(square[i]) * correction + real(eps))


@helper
def _power(base: float, exponent: int) -> float:
    """By squaring, which unlike the C library's pow gives the same bits on every system."""
    result = 1.0
    while exponent > 0:
        result *= base if exponent & 1 else 1.0
        base = base * base if base > 1e-20 else 0.0  # Subnormal numbers are slow, and 1 - x hides them.
        exponent >>= 1
    return result


@helper
def ftrl(row: Array, state: Array, grad: Array, lr: float, l1: float, l2: float, beta: float) -> None:
    """FTRL-Proximal, with z stored only while its weight is 0.

    Any other weight determines its z. Deriving z from it gives the published algorithm's results, and
    lets a weight survive an initializer, an assign or a change of rate, which a stored z would undo.
    """
    real, z = row.dtype.type, state[len(row) :]
    zero, rate, threshold = real(0), real(lr), real(l1)
    for i in range(len(row)):
        weight = row[i]
        state[i] += grad[i] * grad[i]
        scale = real(beta) + math.sqrt(state[i]) + rate * real(l2)
        if rate > 0 and scale > 0:
            pull = grad[i] + (z[i] if weight == 0 else -math.copysign(threshold, weight))
            new_z = pull - weight * scale / rate
            if abs(new_z) > threshold:
                row[i], z[i] = weight - rate * (pull - math.copysign(threshold, new_z)) / scale, zero
            else:
                row[i], z[i] = zero, new_z


def step_for(optimizer: optim.Optimizer | None) -> Step:
    if optimizer is None:
        return add
    if isinstance(optimizer, optim.SGD):
        return momentum_sgd if optimizer.momentum else decayed_sgd if optimizer.weight_decay else sgd
    step: Step = globals()[optimizer.name]
    return step
