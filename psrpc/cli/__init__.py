"""The `psrpc` command, with one module for each subcommand. Start at `main.py`.

Each module imports its work late, so that --help is quick. `make docs` turns the help texts into docs/cli.md.
Flags that several commands share are in `options.py`. `start.py` is no command: it holds `psrpc.start`.
"""
