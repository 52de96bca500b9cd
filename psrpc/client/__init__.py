"""The library that pushes and pulls. It does the waiting and the I/O for `protocol.client`, which decides.

Start at `blocking.py` for the public classes, then follow a call through `handles.py` and `driver.py`.
`connection.py` has the calls that go to the scheduler. Services and commands call it too, through `control.py`.
"""
