"""Rewrites a user's array expressions as loops. Numba would allocate each result, which costs more than a step.

Only a statement at the top level of the function is rewritten, and only if all of it is known to work element
by element. Any other runs as it was written.
"""

import ast
import inspect
import math
import textwrap
from collections import Counter
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from psrpc import optim

Function = Callable[..., None]

_INDEX = "psrpc_index"
_OPERATORS = ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow
_UFUNCS = np.sqrt, np.square, np.abs, np.sign, np.maximum, np.minimum, np.exp, np.log, np.log1p, np.tanh
_TO_NUMBER = np.sum, np.mean, np.max, np.min, np.dot, math.sqrt, math.exp, math.log, math.pow


class Rewritten(NamedTuple):
    function: Function
    scratch_rows: int = 0
    """Arrays that it takes after its own arguments."""
    may_raise: bool = True


def as_loops(definition: optim.Definition) -> Rewritten:
    function: Any = definition.function
    if (tree := _parse(function)) is None:
        return Rewritten(function)
    if {"range", "len", _INDEX} & {*function.__globals__, *function.__code__.co_varnames}:
        return Rewritten(function)
    rewriter = _Rewriter(definition, tree)
    # Of all that becomes a loop, only an index or a power can raise.
    may_raise = any(
        isinstance(node, ast.Pow)
        or (isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Slice))
        for statement in tree.body
        for node in ast.walk(statement)
    )
    statements, tree.body = tree.body[ast.get_docstring(tree) is not None :] or tree.body, []
    loop = None
    for statement in statements:
        if (body := rewriter.for_one_element(statement)) is None:
            tree.body.append(statement)
            loop, may_raise = None, True
            continue
        if loop is None:  # Neighbours share a loop, since none reads another element's result.
            tree.body.append(loop := rewriter.empty_loop(statement))
        loop.body.append(ast.copy_location(body, statement))
    tree.args.args += [ast.arg(name) for name in rewriter.scratch]
    return Rewritten(
        FunctionType(_code(tree, function), function.__globals__), len(rewriter.scratch), may_raise
    )


def _parse(function: Any) -> ast.FunctionDef | None:
    """None if the source is absent, or has changed since it was imported."""
    try:
        lines, first = inspect.getsourcelines(function.__code__)
        (tree,) = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1).body
    except (OSError, SyntaxError, ValueError):
        return None
    if not isinstance(tree, ast.FunctionDef) or function.__closure__:
        return None
    tree.decorator_list, tree.args.defaults = [], []
    parsed, running = _code(tree, function), function.__code__
    parts = "co_code", "co_consts", "co_names", "co_varnames"
    return tree if all(getattr(parsed, part) == getattr(running, part) for part in parts) else None


def _code(tree: ast.FunctionDef, function: Any) -> CodeType:
    # Python compiles `np.sqrt(x)` otherwise where it has seen `np` imported. This module is never run.
    modules = [name for name, value in function.__globals__.items() if inspect.ismodule(value)]
    imports = [ast.Import([ast.alias(name)]) for name in modules]
    module = ast.fix_missing_locations(ast.Module([*imports, tree], []))
    compiled = compile(module, function.__code__.co_filename, "exec")
    return next(constant for constant in compiled.co_consts if isinstance(constant, CodeType))


class _Rewriter:
    def __init__(self, definition: optim.Definition, tree: ast.FunctionDef) -> None:
        self.scratch: list[str] = []
        self._globals = definition.function.__globals__
        self._locals = {*definition.function.__code__.co_varnames, *definition.function.__code__.co_cellvars}
        # `x += ...` leaves an array the same array, and a number a number.
        augmented = {id(node.target) for node in ast.walk(tree) if isinstance(node, ast.AugAssign)}
        self._bindings = Counter(
            node.id
            for node in ast.walk(tree)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and id(node) not in augmented
        )
        self._updated = {
            ast.unparse(node.target) for node in ast.walk(tree) if isinstance(node, ast.AugAssign)
        }
        arguments = list(inspect.signature(definition.function).parameters)
        self._bindings.update(arguments)
        self._row, self._grad = arguments[:2]
        wide = [self._row, self._grad, *[name for name, size in definition.state if size == "dim"]]
        self._rows = {name for name in wide if self._bindings[name] == 1}
        self._short = {name for name, size in definition.state if size != "dim"}
        self._numbers = set(filter(self._is_constant, definition.defaults))

    def empty_loop(self, location: ast.stmt) -> ast.For:
        header = ast.parse(f"range(len({self._row}))", mode="eval").body
        loop = ast.For(ast.Name(_INDEX, ast.Store()), header, [], [])
        for node in ast.walk(loop):
            ast.copy_location(node, location)
        return loop

    def for_one_element(self, statement: ast.stmt) -> ast.stmt | None:
        """What a loop over the row should do in the place of this statement, if a loop can."""
        match statement:
            case ast.AugAssign(ast.Name(name), operator, value) if isinstance(operator, _OPERATORS):
                if self._is_writable(name) and self._is_elementwise(value):
                    return ast.AugAssign(_element(name, ast.Store()), operator, self._of_element(value))
            case ast.Assign([ast.Subscript(ast.Name(name), ast.Slice(None, None, None))], value):
                if self._is_writable(name) and self._is_elementwise(value):
                    return ast.Assign([_element(name, ast.Store())], self._of_element(value))
            case ast.Assign([ast.Name(name)], value) if self._bindings[name] == 1:
                if self._is_number(value):
                    self._numbers.update(filter(self._is_constant, [name]))
                elif self._is_elementwise(value) and not isinstance(value, ast.Name):
                    self.scratch.append(name)
                    self._rows.add(name)
                    return ast.Assign([_element(name, ast.Store())], self._of_element(value))
        return None

    def _is_constant(self, name: str) -> bool:
        return self._bindings[name] == 1 and name not in self._updated

    def _is_writable(self, name: str) -> bool:
        return name in self._rows and name != self._grad

    def _is_elementwise(self, node: ast.expr) -> bool:
        match node:
            case ast.Name(name) if name in self._rows:
                return True
            case ast.Subscript(ast.Name(name), ast.Constant(int())):
                return name in self._short  # A loop would change a row's element under its own feet.
        operands = self._operands(node)
        return all(map(self._is_elementwise, operands)) if operands else self._is_plain_number(node)

    def _is_number(self, node: ast.expr) -> bool:
        match node:
            case ast.Subscript(ast.Name(name), ast.Constant(int())):
                return name in self._short or name in self._rows
            case ast.Call(function, arguments, []) if self._names(function, _TO_NUMBER):
                return all(self._is_elementwise(each) or self._is_number(each) for each in arguments) and (
                    not self._names(function, [np.dot]) or not any(map(self._is_number, arguments))
                )
        operands = self._operands(node)
        return all(map(self._is_number, operands)) if operands else self._is_plain_number(node)

    def _is_plain_number(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Name) and node.id in self._locals:
            return node.id in self._numbers
        return isinstance(node.value if isinstance(node, ast.Constant) else self._look_up(node), int | float)

    def _operands(self, node: ast.expr) -> list[ast.expr]:
        """Of an operation that works element by element. Empty for any other."""
        match node:
            case ast.BinOp(left, operator, right) if isinstance(operator, _OPERATORS):
                return [left, right]
            case ast.UnaryOp(ast.USub(), operand):
                return [operand]
            case ast.Call(function, arguments, []) if self._names(function, _UFUNCS):
                return arguments if len(arguments) == self._look_up(function).nin else []
        return []

    def _names(self, node: ast.expr, functions: Any) -> bool:
        return any(self._look_up(node) is function for function in functions)

    def _look_up(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name) if name not in self._locals:
                return self._globals.get(name)
            case ast.Attribute(owner, name) if inspect.ismodule(module := self._look_up(owner)):
                return getattr(module, name, None)
        return None

    def _of_element(self, value: ast.expr) -> ast.expr:
        rows = self._rows

        class ToElements(ast.NodeTransformer):
            def visit_Name(self, node: ast.Name) -> ast.expr:
                return _element(node.id, ast.Load()) if node.id in rows else node

        element: ast.expr = ToElements().visit(value)
        return element


def _element(name: str, context: ast.expr_context) -> ast.Subscript:
    return ast.Subscript(ast.Name(name, ast.Load()), ast.Name(_INDEX, ast.Load()), context)
