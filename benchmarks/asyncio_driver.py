"""Steps on many tables, through the asyncio client."""

import asyncio
import time
from typing import Any

from psrpc import optim
from psrpc.bench.drivers import ManyTables, table_names
from psrpc.bench.workloads import LR, Load


class AsyncioTables(ManyTables):
    """The blocking client `ps` only fills and checks the tables. `client` takes the steps, on `runner`'s loop."""

    def __init__(self, runner: asyncio.Runner, client: Any, ps: Any, name: str, load: Load) -> None:
        super().__init__(ps, name, load)
        self._runner, self._client = runner, client
        options = {"dim": load.workload.dim, "optimizer": optim.SGD(lr=LR)}
        self.prepare_calls([runner.run(client.table(each, **options)) for each in table_names(name, load)])

    def take_steps(self, seconds: float) -> list[float]:
        # The loop is entered once, as in a real program, and not once a step.
        return self._runner.run(self._take_steps(seconds))

    async def _take_steps(self, seconds: float) -> list[float]:
        index, stamps = self.steps, [time.perf_counter()]
        while True:
            batch = index % len(self.pulls)
            self.rows = await self._client.pull_many(self.pulls[batch])
            await self._client.push_many(self.pushes[batch])
            index += 1
            stamps.append(time.perf_counter())
            if stamps[-1] >= stamps[0] + seconds:
                return stamps
