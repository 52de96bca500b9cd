from psrpc.cli.main import main

main()
