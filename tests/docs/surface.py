"""Prints everything that programs may rely on. `python -m tests.docs.surface > tests/docs/surface.txt` pins it."""

import importlib
import inspect

import click

import psrpc
from psrpc.cli.main import main

MODULES = ("", ".aio", ".codecs", ".commands", ".init", ".optim", ".torch")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return str(inspect.Signature([parameter for parameter in bare if parameter.name != "self"]))


def describe(name, member):
    if inspect.isfunction(member):
        yield name + signature(member)
    elif inspect.isclass(member):
        yield name
        own = {
            key: value for base in member.__mro__[::-1] for key, value in vars(base).items() if is_ours(base)
        }
        for key, value in sorted(own.items()):
            if key == "__init__" or not key.startswith("_"):
                yield from describe(f"{name}.{key}", value)
    else:
        yield name


def is_ours(base):
    return base.__module__.startswith("psrpc")


def lines():
    for suffix in MODULES:
        module = importlib.import_module(psrpc.__name__ + suffix)
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    context = click.Context(main)
    for name in main.list_commands(context):
        for parameter in main.get_command(context, name).params:
            yield f"psrpc {name} {' '.join(parameter.opts + parameter.secondary_opts)}"


if __name__ == "__main__":
    print("\n".join(lines()))
