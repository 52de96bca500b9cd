"""What every psrpc process has: its event loop, signals, parent and command handlers."""
