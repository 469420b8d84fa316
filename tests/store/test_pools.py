import asyncio
import threading

import pytest

from sublet.errors import Unavailable
from sublet.store.pools import Pool


@pytest.fixture
def answers():
    """Work that waits for it hangs until the test sets it, or ends."""
    event = threading.Event()
    yield event
    event.set()


def pool(threads, share):
    return Pool("The store", threads=threads, share=share, wait_s=60, code="down")


def test_one_tenants_hung_work_takes_only_its_share(answers):
    store = pool(threads=3, share=2)
    hung = [store.submit("acme", answers.wait) for _ in range(12)]
    assert [store.submit("bolt", lambda n=n: n).result(60) for n in range(5)] == [*range(5)]
    assert sum(future.running() for future in hung) <= 2
    answers.set()
    assert all(future.result(60) for future in hung)


def test_tenants_take_turns(answers):
    store, order = pool(threads=1, share=1), []
    store.submit("other", answers.wait)
    futures = [store.submit(t, lambda t=t: order.append(t)) for t in "aaabbc"]
    answers.set()
    for future in futures:
        future.result(60)
    assert "".join(order) == "abcaba"


def test_work_that_waits_too_long_or_is_cancelled_never_starts(answers):
    store, done, begun = pool(threads=1, share=1), [], threading.Event()

    async def main():
        hung = asyncio.create_task(store.run("acme", lambda: begun.set() or answers.wait()))
        await asyncio.to_thread(begun.wait, 60)
        store.wait_s = 0.2
        with pytest.raises(Unavailable, match="The store") as refusal:
            await store.run("bolt", done.append, "late")
        assert refusal.value.code == "down"
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(store.run("bolt", done.append, "cancelled"), 0.01)
        answers.set()
        assert await hung  # what has begun is waited for
        store.wait_s = 60
        with pytest.raises(ZeroDivisionError):
            await store.run("bolt", divmod, 1, 0)

    asyncio.run(main())
    assert not done
