"""Moving messages between processes, on lanes: gRPC, TCP, RDMA and shared memory.

Start at `lane.py`, which says what a lane offers, and `registry.py`, which lists the lanes. `dialer.py` is the
client's end, and `listener.py` the server's. For tokens and TLS, start at `security.py`.
"""
