from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class ServerLoad(_message.Message):
    __slots__ = ("uptime_s", "busy_s", "keys_pushed", "keys_pulled", "bytes_moved")
    UPTIME_S_FIELD_NUMBER: _ClassVar[int]
    BUSY_S_FIELD_NUMBER: _ClassVar[int]
    KEYS_PUSHED_FIELD_NUMBER: _ClassVar[int]
    KEYS_PULLED_FIELD_NUMBER: _ClassVar[int]
    BYTES_MOVED_FIELD_NUMBER: _ClassVar[int]
    uptime_s: float
    busy_s: float
    keys_pushed: int
    keys_pulled: int
    bytes_moved: int
    def __init__(self, uptime_s: _Optional[float] = ..., busy_s: _Optional[float] = ..., keys_pushed: _Optional[int] = ..., keys_pulled: _Optional[int] = ..., bytes_moved: _Optional[int] = ...) -> None: ...

class RankLoad(_message.Message):
    __slots__ = ("session", "group", "rank", "pushes", "waited_s")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    PUSHES_FIELD_NUMBER: _ClassVar[int]
    WAITED_S_FIELD_NUMBER: _ClassVar[int]
    session: int
    group: str
    rank: int
    pushes: int
    waited_s: float
    def __init__(self, session: _Optional[int] = ..., group: _Optional[str] = ..., rank: _Optional[int] = ..., pushes: _Optional[int] = ..., waited_s: _Optional[float] = ...) -> None: ...

class LaneLoad(_message.Message):
    __slots__ = ("streams",)
    class StreamsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    streams: _containers.ScalarMap[str, int]
    def __init__(self, streams: _Optional[_Mapping[str, int]] = ...) -> None: ...
