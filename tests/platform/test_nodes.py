import asyncio
import threading

from sublet.platform.calls import nodes
from sublet.settings import Settings
from sublet.worker.rpc.client import WorkerClient, if_up
from sublet.worker.rpc.registry import Leases


def test_a_hung_look_for_workers_takes_one_thread_and_holds_up_nothing(monkeypatch):
    looks, answers = [], threading.Event()

    def live(_):
        looks.append(threading.current_thread())
        answers.wait()
        return {"found": "127.0.0.1:1"}

    monkeypatch.setattr(Leases, "live", live)
    monkeypatch.setattr(nodes.Nodes, "_stay_connected", lambda *_: asyncio.sleep(0))
    monkeypatch.setattr(nodes, "WorkerClient", lambda address, *_: address)
    monkeypatch.setattr(nodes, "LOOK_S", 0.02)
    monkeypatch.setattr(nodes, "LOOK_EVERY_S", 0.01)

    async def main():
        gateway, reviews = (
            nodes.Nodes(Settings(redis_url="redis://127.0.0.1"), None),
            asyncio.Queue(),
        )
        gateway.dispatcher.review = lambda: reviews.put_nowait(None)
        await gateway.start()
        for _ in range(20):
            await reviews.get()
        assert len(looks) <= 1 and not gateway.clients
        answers.set()
        while not gateway.clients:
            await reviews.get()
        await gateway.close()

    asyncio.run(asyncio.wait_for(main(), 60))


def test_a_gateway_stops_just_as_it_learns_whether_a_worker_is_drained(monkeypatch):
    monkeypatch.setattr(Leases, "live", lambda _: {"gone": "127.0.0.1:1"})
    monkeypatch.setattr(WorkerClient, "run_session", lambda *_: asyncio.sleep(0, False))

    async def main():
        closings = asyncio.Queue()

        async def is_drained(name):
            closings.put_nowait(asyncio.create_task(gateway.close()))
            return False

        gateway = nodes.Nodes(Settings(redis_url="redis://127.0.0.1"), is_drained)
        await gateway.start()
        await (await closings.get())
        assert closings.empty() and not gateway.clients

    asyncio.run(asyncio.wait_for(main(), 60))


def test_a_question_to_a_worker_that_is_dropped_meanwhile_finds_it_down():
    async def main():
        reached = asyncio.Queue()
        silent = await asyncio.start_server(lambda *ends: reached.put_nowait(ends), "127.0.0.1", 0)
        client = WorkerClient(f"127.0.0.1:{silent.sockets[0].getsockname()[1]}", Settings())
        dropped, given_up = (asyncio.create_task(if_up(client.status())) for _ in range(2))
        _, writer = await reached.get()
        given_up.cancel()
        await client.close()
        await asyncio.wait([dropped, given_up])
        writer.close()
        silent.close()
        assert given_up.cancelled() and not dropped.cancelled() and dropped.result() is None

    asyncio.run(asyncio.wait_for(main(), 60))
