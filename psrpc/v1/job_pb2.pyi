from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RegisterWorkerRequest(_message.Message):
    __slots__ = ("name", "address")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    name: str
    address: str
    def __init__(self, name: _Optional[str] = ..., address: _Optional[str] = ...) -> None: ...

class RegisterWorkerResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("name", "address", "state", "jobs", "examples")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    name: str
    address: str
    state: str
    jobs: _containers.RepeatedScalarFieldContainer[str]
    examples: int
    def __init__(self, name: _Optional[str] = ..., address: _Optional[str] = ..., state: _Optional[str] = ..., jobs: _Optional[_Iterable[str]] = ..., examples: _Optional[int] = ...) -> None: ...

class TrainRequest(_message.Message):
    __slots__ = ("job", "plan", "tasks", "min_workers", "wait_s", "grouped", "by_turns")
    JOB_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    MIN_WORKERS_FIELD_NUMBER: _ClassVar[int]
    WAIT_S_FIELD_NUMBER: _ClassVar[int]
    GROUPED_FIELD_NUMBER: _ClassVar[int]
    BY_TURNS_FIELD_NUMBER: _ClassVar[int]
    job: str
    plan: bytes
    tasks: _containers.RepeatedCompositeFieldContainer[Task]
    min_workers: int
    wait_s: float
    grouped: bool
    by_turns: bool
    def __init__(self, job: _Optional[str] = ..., plan: _Optional[bytes] = ..., tasks: _Optional[_Iterable[_Union[Task, _Mapping]]] = ..., min_workers: _Optional[int] = ..., wait_s: _Optional[float] = ..., grouped: _Optional[bool] = ..., by_turns: _Optional[bool] = ...) -> None: ...

class TrainResponse(_message.Message):
    __slots__ = ("shift", "report", "lost", "failure", "held")
    SHIFT_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    shift: Shift
    report: TaskReport
    lost: LostWorker
    failure: PassFailure
    held: Held
    def __init__(self, shift: _Optional[_Union[Shift, _Mapping]] = ..., report: _Optional[_Union[TaskReport, _Mapping]] = ..., lost: _Optional[_Union[LostWorker, _Mapping]] = ..., failure: _Optional[_Union[PassFailure, _Mapping]] = ..., held: _Optional[_Union[Held, _Mapping]] = ...) -> None: ...

class Task(_message.Message):
    __slots__ = ("id", "splits", "part", "parts")
    ID_FIELD_NUMBER: _ClassVar[int]
    SPLITS_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    id: int
    splits: _containers.RepeatedScalarFieldContainer[str]
    part: int
    parts: int
    def __init__(self, id: _Optional[int] = ..., splits: _Optional[_Iterable[str]] = ..., part: _Optional[int] = ..., parts: _Optional[int] = ...) -> None: ...

class Shift(_message.Message):
    __slots__ = ("workers",)
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    workers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, workers: _Optional[_Iterable[str]] = ...) -> None: ...

class TaskReport(_message.Message):
    __slots__ = ("worker", "task", "examples", "loss", "finished", "tally", "timing", "weight")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    TALLY_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    worker: str
    task: int
    examples: int
    loss: float
    finished: bool
    tally: bytes
    timing: Timing
    weight: float
    def __init__(self, worker: _Optional[str] = ..., task: _Optional[int] = ..., examples: _Optional[int] = ..., loss: _Optional[float] = ..., finished: _Optional[bool] = ..., tally: _Optional[bytes] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ..., weight: _Optional[float] = ...) -> None: ...

class Timing(_message.Message):
    __slots__ = ("reading_s", "computing_s", "communicating_s")
    READING_S_FIELD_NUMBER: _ClassVar[int]
    COMPUTING_S_FIELD_NUMBER: _ClassVar[int]
    COMMUNICATING_S_FIELD_NUMBER: _ClassVar[int]
    reading_s: float
    computing_s: float
    communicating_s: float
    def __init__(self, reading_s: _Optional[float] = ..., computing_s: _Optional[float] = ..., communicating_s: _Optional[float] = ...) -> None: ...

class Held(_message.Message):
    __slots__ = ("worker", "seconds")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    worker: str
    seconds: float
    def __init__(self, worker: _Optional[str] = ..., seconds: _Optional[float] = ...) -> None: ...

class LostWorker(_message.Message):
    __slots__ = ("worker", "reason", "tasks")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    worker: str
    reason: str
    tasks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, worker: _Optional[str] = ..., reason: _Optional[str] = ..., tasks: _Optional[_Iterable[int]] = ...) -> None: ...

class PassFailure(_message.Message):
    __slots__ = ("code", "message")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...
