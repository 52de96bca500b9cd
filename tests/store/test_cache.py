import os
import runpy
import subprocess
import sys
import tempfile

import pytest
from numba.core import event

from psrpc.kernels import cache

SOURCE = """
from psrpc.kernels.jit import INT, kernel

@kernel(INT)
def add(x):
    return x + 1
"""
# Prints the functions compiled, and whether the compiler was so much as started.
COUNTED = """
import sys
from numba.core import event
with event.install_recorder("numba:compile") as recorder:
    exec(sys.argv[1])
print(len(recorder.buffer) // 2, "numba.np.linalg" in sys.modules)
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "adding.py").write_text(SOURCE)
    return tmp_path / "adding.py"


def compiles(module, expected=2):
    """Whether a fresh import has to compile its kernel."""
    with event.install_recorder("numba:compile") as recorder:
        assert runpy.run_path(str(module))["add"].run(1) == expected
    return bool(recorder.buffer)


def run_together(code, count):
    command = [sys.executable, "-c", COUNTED, code]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(count)]
    return sorted(process.communicate()[0].strip() for process in processes)


def test_a_second_process_compiles_nothing():
    code = """
import numpy as np
from psrpc import init, optim, spec
from psrpc.kernels import keys
from psrpc.store import table
keys.prepare("float32")
some = np.arange(9000, dtype=np.uint64)
for dim in (1, 3):
    table.prepare(made := spec.TableSpec("t", dim, optimizer=optim.Adam(), init=init.Normal()))
    store = table.TableStore(made, 4)
    store.push(keys.unique(some // 2)[0], np.ones((4500, dim), np.float32))
    store.drop(np.arange(4) < 2)
    assert keys.all_finite.run(store.pull(some), 4)
"""
    exec(code, {})
    assert run_together(code, 1) == ["0 False"]


def test_processes_that_start_together_compile_once(module):
    code = f"sys.path.append({str(module.parent)!r}); import adding; assert adding.add.run(1) == 2"
    assert run_together(code, 3) == ["0 False", "0 False", "1 True"]


def test_a_suspended_compiler_is_not_waited_for_forever(module, monkeypatch):
    monkeypatch.setattr(cache, "_WAIT_S", 0.05)
    with cache.Entry(module, "add").turn(wait=False) as mine:
        assert mine and compiles(module)


@pytest.mark.parametrize("blocked", range(4))
def test_the_first_folder_that_can_be_written_is_used(module, blocked):
    folders = [module.parent / name for name in ("__pycache__", "home", f"psrpc-kernels-{os.getuid()}")]
    for folder in folders[:blocked]:
        folder.touch()  # A file in its place stops even root.
    assert compiles(module)
    assert compiles(module) == (blocked == 3)
    assert [bool(list(folder.rglob("*.kernel"))) for folder in folders] == [i == blocked for i in range(3)]
    assert not any(folder.exists() for folder in folders[blocked + 1 :])


def test_a_read_only_folder_is_read(module, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    assert compiles(module)
    monkeypatch.setattr(os, "mkdir", refuse)
    monkeypatch.setattr(cache.Path, "mkdir", refuse)
    (module.parent / "__pycache__").chmod(0o555)
    assert not compiles(module)


def test_a_temporary_folder_that_others_can_write_is_not_trusted(module):
    assert compiles(module)
    (module.parent / "__pycache__").rename(module.parent / f"psrpc-kernels-{os.getuid()}").chmod(0o777)
    assert compiles(module)


def test_a_damaged_file_is_replaced(module):
    assert compiles(module)
    [file] = module.parent.rglob("*.kernel")
    file.write_bytes(file.read_bytes()[:-100])
    assert compiles(module) and not compiles(module)


def test_changed_source_is_compiled_again(module):
    assert compiles(module)
    module.write_text(SOURCE.replace("x + 1", "x + 5"))
    cache._build.cache_clear()
    assert compiles(module, expected=6)
