"""Fills the kernel cache as the image is built, so that no container has to compile."""

import importlib
import itertools
import pkgutil

from psrpc import data, init, kernels, optim, protocol, server, store, training
from psrpc.kernels import jit, keys
from psrpc.spec import DTYPES, TableSpec
from psrpc.store import limited, table

# One for each kernel: SGD has three.
OPTIMIZERS = [
    *(kind() for kind in optim.BUILT_IN.values()),
    optim.SGD(weight_decay=0.1),
    optim.SGD(momentum=0.9),
]


def compile_tables() -> None:
    for dtype, dim in itertools.product(DTYPES, (1, 2)):
        keys.prepare(dtype)
        table.prepare(TableSpec("any", dim, dtype))
        if dtype.startswith("float"):
            for optimizer in OPTIMIZERS:
                table.prepare(TableSpec("any", dim, dtype, optimizer))
            for initializer in (init.Uniform(), init.Normal()):
                table.prepare(TableSpec("any", dim, dtype, init=initializer))
    limited.prepare(TableSpec("any", admit_after=2))


def compile_the_rest() -> None:
    """Every kernel that a module declares, such as the file readers' and the models'."""
    for package in (kernels, store, protocol, server, data, training):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            declared = vars(importlib.import_module(module.name)).values()
            jit.prepare(*(each for each in declared if isinstance(each, jit.Kernel)))


if __name__ == "__main__":
    compile_tables()
    compile_the_rest()
