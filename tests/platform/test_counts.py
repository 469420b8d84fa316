"""Rate limits' counts: in one process, and across gateways on a real Redis."""

import asyncio
import contextlib
from types import SimpleNamespace

from sublet.platform.tenants import shared_counts
from sublet.platform.tenants.counts import LocalCounts
from sublet.platform.tenants.shared_counts import SharedCounts


async def until(condition):
    async with asyncio.timeout(30):
        while not await condition():
            await asyncio.sleep(0.02)


@contextlib.asynccontextmanager
async def gateway(redis):
    counts = SharedCounts(redis.url)
    task = asyncio.create_task(counts.run())
    try:
        yield counts
    finally:  # with no farewell, as if it were killed
        task.cancel()
        await asyncio.wait([task])


def test_an_allowance_drains_evenly_and_an_overdraft_is_made_up(monkeypatch):
    async def scenario():
        now = 0
        monkeypatch.setattr(
            f"{LocalCounts.__module__}.time", SimpleNamespace(monotonic=lambda: now)
        )
        counts = LocalCounts()
        assert await counts.take("a", 60, 60) == (True, 60)
        assert await counts.take("a", 1, 60) == (False, 60)
        assert await counts.take("b", 1, 60) == (True, 1)
        counts.add("a", 30, 60)
        now = 39
        assert await counts.take("a", 10, 60) == (False, 51)
        now = 1000
        assert await counts.take("a", 10, 60) == (True, 10)

    asyncio.run(scenario())


def test_limits_hold_across_gateways_and_a_dead_ones_places_lapse(redis, monkeypatch):
    monkeypatch.setattr(shared_counts, "TIMEOUT_S", 30)

    async def scenario():
        async with gateway(redis) as first, gateway(redis) as second:
            both = [first, second] * 10
            taken = await asyncio.gather(*(counts.take("rate", 1, 3) for counts in both))
            assert sum(one.granted for one in taken) == 3
            entered = await asyncio.gather(
                *(c.enter("at once", str(i), 5) for i, c in enumerate(both))
            )
            assert sum(entered) == 5
            both[entered.index(True)].leave("at once", str(entered.index(True)))
            await until(lambda: second.enter("at once", "next", 5))
            first.add("tokens", 500, 100)
            await first.take("tokens", 0, 100)
            assert (await second.take("tokens", 1, 100)).used > 400

        monkeypatch.setattr(shared_counts, "LEASE_S", 0.5)
        monkeypatch.setattr(shared_counts, "RENEW_S", 0.05)
        async with gateway(redis) as survivor:
            async with gateway(redis) as doomed:
                assert await doomed.enter("one", "a", 1)

                async def lease_end():
                    return await survivor._redis.zscore(f"{shared_counts.PREFIX}one", "a") or 0

                async def is_renewed():
                    return await lease_end() > first_end

                first_end = await lease_end()
                await until(is_renewed)
            await until(lambda: survivor.enter("one", "b", 1))

    asyncio.run(scenario())


def test_without_redis_local_counts_decide_and_it_learns_them_again(redis, monkeypatch):
    monkeypatch.setattr(shared_counts, "RENEW_S", 0.05)

    async def scenario():
        async with gateway(redis) as first, gateway(redis) as second:
            assert (await first.take("rate", 1, 2)).granted and await first.enter("calls", "a", 2)
            redis.kill()
            assert [(await first.take("rate", 1, 2)).granted for _ in range(2)] == [True, False]
            assert [await first.enter("calls", id, 2) for id in "bc"] == [True, False]
            await asyncio.to_thread(redis.start)

            async def is_full():
                entered = await second.enter("calls", "d", 2)
                second.leave("calls", "d")
                return not entered

            await until(is_full)

    asyncio.run(scenario())
