"""A contract for `lint-imports`: no module imports itself through others.

The built-in `acyclic_siblings` would miss a circle through a package's `__init__`.
"""

from importlinter import Contract, ContractCheck, output


class NoCircles(Contract):
    def check(self, graph, verbose):
        # The top `__init__` loads its names on first use, and imports them only for type checkers.
        for imported in graph.find_modules_directly_imported_by("psrpc"):
            graph.remove_import(importer="psrpc", imported=imported)
        circles = {
            frozenset(chain): (module, *chain)
            for module in sorted(graph.modules)
            for imported in graph.find_modules_directly_imported_by(module)
            if (chain := graph.find_shortest_chain(imported, module))
        }
        return ContractCheck(kept=not circles, metadata={"circles": list(circles.values())})

    def render_broken_contract(self, check):
        for circle in check.metadata["circles"]:
            output.print_error(" -> ".join(circle))
