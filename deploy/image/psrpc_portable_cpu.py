"""Has numba compile for a class of processors, so that the image's kernels load on other machines too.

A .pth file calls `install` in every Python process, so it also holds for a user's own command and for `exec`.
"""

import os

_X86_64_V3 = {"avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "xsave"}


def install() -> None:
    if "NUMBA_CPU_NAME" not in os.environ:
        with open("/proc/cpuinfo") as lines:
            flags = next((line for line in lines if line.startswith("flags")), "")
        os.environ.update(NUMBA_CPU_NAME=portable_cpu(flags), NUMBA_CPU_FEATURES="")


def portable_cpu(flags: str) -> str:
    return "x86-64-v3" if _X86_64_V3.issubset(flags.split()) else "generic"
