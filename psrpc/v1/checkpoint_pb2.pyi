import datetime

from google.protobuf import timestamp_pb2 as _timestamp_pb2
from psrpc.v1 import common_pb2 as _common_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Manifest(_message.Message):
    __slots__ = ("saved_at", "tables")
    SAVED_AT_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    saved_at: _timestamp_pb2.Timestamp
    tables: _containers.RepeatedCompositeFieldContainer[SavedTable]
    def __init__(self, saved_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., tables: _Optional[_Iterable[_Union[SavedTable, _Mapping]]] = ...) -> None: ...

class SavedTable(_message.Message):
    __slots__ = ("spec", "lr", "parts")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    spec: _common_pb2.TableSpec
    lr: float
    parts: _containers.RepeatedCompositeFieldContainer[Part]
    def __init__(self, spec: _Optional[_Union[_common_pb2.TableSpec, _Mapping]] = ..., lr: _Optional[float] = ..., parts: _Optional[_Iterable[_Union[Part, _Mapping]]] = ...) -> None: ...

class Part(_message.Message):
    __slots__ = ("file", "rows", "size_bytes", "sha256", "candidates")
    FILE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    file: str
    rows: int
    size_bytes: int
    sha256: str
    candidates: bool
    def __init__(self, file: _Optional[str] = ..., rows: _Optional[int] = ..., size_bytes: _Optional[int] = ..., sha256: _Optional[str] = ..., candidates: _Optional[bool] = ...) -> None: ...

class GetRoundsRequest(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: int
    def __init__(self, version: _Optional[int] = ...) -> None: ...

class GetRoundsResponse(_message.Message):
    __slots__ = ("rounds", "shards")
    class RoundsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: _common_pb2.Clock
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[_common_pb2.Clock, _Mapping]] = ...) -> None: ...
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    rounds: _containers.MessageMap[int, _common_pb2.Clock]
    shards: bytes
    def __init__(self, rounds: _Optional[_Mapping[int, _common_pb2.Clock]] = ..., shards: _Optional[bytes] = ...) -> None: ...

class SavePartsRequest(_message.Message):
    __slots__ = ("version", "table", "shards", "path", "prefix", "companions")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    COMPANIONS_FIELD_NUMBER: _ClassVar[int]
    version: int
    table: int
    shards: bytes
    path: str
    prefix: str
    companions: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, version: _Optional[int] = ..., table: _Optional[int] = ..., shards: _Optional[bytes] = ..., path: _Optional[str] = ..., prefix: _Optional[str] = ..., companions: _Optional[_Iterable[int]] = ...) -> None: ...

class SavePartsResponse(_message.Message):
    __slots__ = ("shards", "parts", "lr", "companions", "passed_ceiling")
    class CompanionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: SavedTable
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[SavedTable, _Mapping]] = ...) -> None: ...
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    COMPANIONS_FIELD_NUMBER: _ClassVar[int]
    PASSED_CEILING_FIELD_NUMBER: _ClassVar[int]
    shards: bytes
    parts: _containers.RepeatedCompositeFieldContainer[Part]
    lr: float
    companions: _containers.MessageMap[int, SavedTable]
    passed_ceiling: bool
    def __init__(self, shards: _Optional[bytes] = ..., parts: _Optional[_Iterable[_Union[Part, _Mapping]]] = ..., lr: _Optional[float] = ..., companions: _Optional[_Mapping[int, SavedTable]] = ..., passed_ceiling: _Optional[bool] = ...) -> None: ...

class LoadPartsRequest(_message.Message):
    __slots__ = ("version", "table", "path", "parts", "lr", "check_only")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    CHECK_ONLY_FIELD_NUMBER: _ClassVar[int]
    version: int
    table: _common_pb2.Table
    path: str
    parts: _containers.RepeatedCompositeFieldContainer[Part]
    lr: float
    check_only: bool
    def __init__(self, version: _Optional[int] = ..., table: _Optional[_Union[_common_pb2.Table, _Mapping]] = ..., path: _Optional[str] = ..., parts: _Optional[_Iterable[_Union[Part, _Mapping]]] = ..., lr: _Optional[float] = ..., check_only: _Optional[bool] = ...) -> None: ...

class LoadPartsResponse(_message.Message):
    __slots__ = ("rows", "candidates")
    class RowsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    class CandidatesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    ROWS_FIELD_NUMBER: _ClassVar[int]
    CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    rows: _containers.ScalarMap[int, int]
    candidates: _containers.ScalarMap[int, int]
    def __init__(self, rows: _Optional[_Mapping[int, int]] = ..., candidates: _Optional[_Mapping[int, int]] = ...) -> None: ...

class SaveCheckpointRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class SaveCheckpointResponse(_message.Message):
    __slots__ = ("path",)
    PATH_FIELD_NUMBER: _ClassVar[int]
    path: str
    def __init__(self, path: _Optional[str] = ...) -> None: ...

class RestoreCheckpointRequest(_message.Message):
    __slots__ = ("path",)
    PATH_FIELD_NUMBER: _ClassVar[int]
    path: str
    def __init__(self, path: _Optional[str] = ...) -> None: ...

class RestoreCheckpointResponse(_message.Message):
    __slots__ = ("path",)
    PATH_FIELD_NUMBER: _ClassVar[int]
    path: str
    def __init__(self, path: _Optional[str] = ...) -> None: ...
