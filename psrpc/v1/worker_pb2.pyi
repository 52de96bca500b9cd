from psrpc.v1 import command_pb2 as _command_pb2
from psrpc.v1 import job_pb2 as _job_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class WorkRequest(_message.Message):
    __slots__ = ("assignment", "task")
    ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    assignment: Assignment
    task: _job_pb2.Task
    def __init__(self, assignment: _Optional[_Union[Assignment, _Mapping]] = ..., task: _Optional[_Union[_job_pb2.Task, _Mapping]] = ...) -> None: ...

class Assignment(_message.Message):
    __slots__ = ("job", "plan", "group", "rank", "workers")
    JOB_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    job: str
    plan: bytes
    group: str
    rank: int
    workers: int
    def __init__(self, job: _Optional[str] = ..., plan: _Optional[bytes] = ..., group: _Optional[str] = ..., rank: _Optional[int] = ..., workers: _Optional[int] = ...) -> None: ...

class WorkResponse(_message.Message):
    __slots__ = ("report", "failure", "held")
    REPORT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    report: _job_pb2.TaskReport
    failure: _job_pb2.PassFailure
    held: _job_pb2.Held
    def __init__(self, report: _Optional[_Union[_job_pb2.TaskReport, _Mapping]] = ..., failure: _Optional[_Union[_job_pb2.PassFailure, _Mapping]] = ..., held: _Optional[_Union[_job_pb2.Held, _Mapping]] = ...) -> None: ...
