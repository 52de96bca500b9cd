"""`make bench`. Start at `sections.py`, which lists what is measured. docs/benchmarks.md has the method."""
