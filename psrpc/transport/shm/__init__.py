"""The shm lane: shared memory beside a Unix socket."""
