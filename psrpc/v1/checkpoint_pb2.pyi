from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar

DESCRIPTOR: _descriptor.FileDescriptor

class GetRoundsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetRoundsResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SavePartsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SavePartsResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LoadPartsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LoadPartsResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SaveCheckpointRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SaveCheckpointResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RestoreCheckpointRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RestoreCheckpointResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
