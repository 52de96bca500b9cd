import asyncio
import inspect

import numpy as np
import pytest

import psrpc


@pytest.mark.parametrize("kind", ["Client", "RaggedTable", "Table", "Tensor"])
def test_both_clients_take_the_same_arguments(kind):
    def methods(owner):
        found = inspect.getmembers(getattr(owner, kind), inspect.isfunction)
        return {n: list(inspect.signature(f).parameters.values()) for n, f in found if not n.startswith("_")}

    assert methods(psrpc.aio) == methods(psrpc)


async def test_every_borrowed_method_is_awaited_to_its_end(cluster, name):
    async with psrpc.aio.connect(cluster.address, rank=0, workers=1, group=name) as ps:
        sgd = psrpc.optim.SGD(lr=1)
        table, tensor = await ps.table(name, optimizer=sgd), await ps.tensor(name + "b", 1, optimizer=sgd)
        ragged = await ps.ragged_table(name + "c", 9, optimizer=sgd)
        for each, given in ((table, ([1], [4])), (tensor, ([4],)), (ragged, ([1], [4], [1]))):
            await each.assign(*given)
            await each.set_lr(0.5)
            await each.push(*given)
        await ps.push_many({table: ([1], [2]), tensor: [2]})
        await ps.barrier()
        assert (await table.push_pull([1], [2])).item() == (await tensor.push_pull([2])).item() == 0
        assert ((await ragged.pull([1]))[0].item(), await ragged.size()) == (2, 1)
        await ragged.delete([1])
        assert (await ragged.size(), await ps.pull_many({}), await ps.pull_many_async({})) == (0, {}, {})
    for each in (ps, table, tensor, ragged):
        for method, function in inspect.getmembers(type(each), inspect.isfunction):
            is_awaited = not (method.startswith("_") or method.endswith("_async") or method == "items")
            assert inspect.iscoroutinefunction(function) or not is_awaited


async def test_tables_and_tensors(cluster, name, lane):
    async with psrpc.aio.connect(cluster.address, transport=lane) as ps:
        table, tensor = await ps.table(name, 2), await ps.tensor(name + "b", (2, 2))
        await asyncio.gather(*(table.push([key % 3], [[1, 2]]) for key in range(300)))
        tensor.push_async(np.eye(2))
        await table.delete([2])
        assert (await table.pull_async([0, 2])).tolist() == [[100, 200], [0, 0]]
        assert (await ps.pull_many({tensor: None}))[tensor].tolist() == [[1, 0], [0, 1]]
        assert await table.size() == sum([len(keys) async for keys, _ in table.items()]) == 2


async def test_a_cancelled_call_goes_on_and_leaves_out_alone(cluster, name):
    first, second = await asyncio.gather(
        *(psrpc.aio.connect(cluster.address, rank=rank, workers=2, group=name) for rank in (0, 1))
    )
    async with first, second:
        mine, theirs = await first.table(name, consistency="sync"), await second.table(name)
        out = np.zeros((1, 1), np.float32)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(mine.push_pull([1], [1], out=out), 0.05)
        await theirs.push([1], [2])
        await asyncio.gather(first.barrier(), second.barrier())
        assert ((await mine.pull([1])).item(), out.item()) == (3, 0)


async def test_flush_raises_only_unseen_failures(cluster, name):
    async with psrpc.aio.connect(cluster.address) as ps:
        table = await ps.table(name)
        await ps.drop_table(name)
        with pytest.raises(psrpc.InvalidArgumentError):
            await table.push_async([1], [1])
        await ps.flush()
        table.push_async([1], [1])
        with pytest.raises(psrpc.InvalidArgumentError, match="dropped"):
            await ps.flush()


async def test_flush_raises_the_failure_of_a_cancelled_push(cluster, name):
    async with psrpc.aio.connect(cluster.address) as ps:
        table = await ps.table(name)
        await ps.drop_table(name)
        table.push_async([1], [1]).cancel()
        with pytest.raises(psrpc.InvalidArgumentError, match="dropped"):
            await ps.flush()
