"""The gRPC settings that a long-lived cluster needs."""

import os

# gRPC reads these when it starts. Its fork handlers abort a child that only wants to do other work.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

MAX_MESSAGE_BYTES = 2**25

_OPTIONS = {
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.max_send_message_length": MAX_MESSAGE_BYTES,
    # gRPC's own threads answer pings, so a peer that only holds the GIL stays alive.
    "grpc.keepalive_time_ms": 3000,
    "grpc.keepalive_timeout_ms": 7000,
    "grpc.http2.ping_timeout_ms": 7000,
    "grpc.http2.max_pings_without_data": 0,
}
CHANNEL_OPTIONS = _OPTIONS | {
    "grpc.enable_http_proxy": 0,
    "grpc.enable_retries": 0,
    "grpc.use_local_subchannel_pool": 1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 250,
    "grpc.min_reconnect_backoff_ms": 5000,  # Despite its name, how long one attempt may take.
    "grpc.dns_min_time_between_resolutions_ms": 500,
    "grpc.service_config_disable_resolution": 1,
}
SERVER_OPTIONS = _OPTIONS | {
    "grpc.so_reuseport": 0,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 1000,
    "grpc.http2.max_ping_strikes": 0,
}
