"""What saving and restoring ask of the process around them.

They take many steps, so they are written as coroutines. They await nothing but a shell, which is asyncio in a
real process and virtual time in the simulator.
"""

import math
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, Protocol, TypeVar

from psrpc.errors import Error

Result = TypeVar("Result")
Runner = TypeVar("Runner")
Job = TypeVar("Job")


class Shell(Protocol):
    def now_s(self) -> float: ...

    async def until(self, condition: Callable[[], object], timeout_s: float = math.inf) -> bool:
        """Whether the condition came true in time."""

    async def sleep(self, delay_s: float) -> None:
        """Let other work run, even if the delay is 0."""

    async def together(self, coroutines: list[Coroutine[Any, Any, None]]) -> None:
        """Run them side by side, until all have ended."""

    async def blocking(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call a function that uses storage, while other work goes on."""


async def share_out(
    shell: Shell,
    jobs: Iterable[Job],
    runners: Iterable[Runner],
    work: Callable[[Runner, Job], Awaitable[object]],
) -> None:
    """Each runner does one job at a time. After an error none is begun, and it is raised when all end."""
    waiting = iter(jobs)
    errors: list[Error] = []

    async def keep_busy(runner: Runner) -> None:
        try:
            for job in waiting:
                if not errors:
                    await work(runner, job)
        except Error as error:
            errors.append(error)

    await shell.together([keep_busy(runner) for runner in runners])
    if errors:
        raise errors[0]


async def for_each(shell: Shell, jobs: list[Job], work: Callable[[Job], Awaitable[object]]) -> None:
    """Do all the jobs at once."""
    await share_out(shell, jobs, jobs, lambda _, job: work(job))
