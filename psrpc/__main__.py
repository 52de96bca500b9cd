from psrpc.cli.main import run

run()
