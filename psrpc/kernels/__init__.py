"""Compiling and caching kernels, and the key and row kernels that several packages use. Start at `jit.py`."""
