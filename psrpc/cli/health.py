"""psrpc health"""

from typing import Any

import click

from psrpc.cli.options import security_options
from psrpc.errors import UnavailableError


@click.command("health")
@click.argument("address")
@click.option(
    "--service",
    default="",
    show_default=False,
    metavar="NAME",
    help="Check this gRPC service, such as psrpc.v1.Server, which serves once it holds its shards.  "
    "[default: the process as a whole]",
)
@security_options
def command(address: str, service: str) -> None:
    """Exit 0 if the process at ADDRESS reports that it is serving."""
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    from psrpc.transport.grpc.channels import open_blocking_channel
    from psrpc.transport.grpc.errors import translate
    from psrpc.transport.security import Security

    channel = open_blocking_channel(address, Security.from_environment())
    stub: Any = health_pb2_grpc.HealthStub(channel)
    try:
        response = stub.Check(health_pb2.HealthCheckRequest(service=service), timeout=5)
    except grpc.RpcError as error:
        raise translate(error, address) from None
    finally:
        channel.close()
    if response.status != response.SERVING:
        raise UnavailableError(f"{address} is not serving {service}")
    click.echo("serving")
