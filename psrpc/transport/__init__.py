"""Moving messages between processes: gRPC, direct sockets and shared memory."""
