"""python -P run_module.py TREE MODULE [ARGUMENTS]: run a module with the psrpc in TREE, and no other."""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    tree, module, *sys.argv[1:] = sys.argv[1:]
    sys.path[:0] = tree, str(Path(__file__).parents[2])
    import psrpc

    # An installed psrpc could otherwise stand in, and the present code would be tested against itself.
    assert list(psrpc.__path__) == [str(Path(tree, "psrpc"))], f"imported {psrpc.__path__}, not {tree}"
    runpy.run_module(module, run_name="__main__", alter_sys=True)
