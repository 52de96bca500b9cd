"""Rows in flat memory, and the compiled kernels that find, read and update them."""
