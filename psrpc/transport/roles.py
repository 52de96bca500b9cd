"""The methods that the read token may call. A new method is closed to it until it is listed here.

A listed method that could also write, or act for a writer's session, checks the caller's token itself.
"""

_BY_SERVICE = {
    "psrpc.v1.Scheduler": (
        "OpenSession",
        "WatchSession",
        "RenewSession",
        "CloseSession",
        "OpenTable",
        "FindTables",
        "GetStatus",
        "WatchLeader",
    ),
    "psrpc.v1.Server": ("Exchange", "OpenLane", "Pull"),
    "grpc.reflection.v1alpha.ServerReflection": ("ServerReflectionInfo",),
}
FOR_READERS = frozenset(f"/{service}/{name}" for service, names in _BY_SERVICE.items() for name in names)
