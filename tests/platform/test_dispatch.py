"""Seeded runs of the dispatcher against workers that decline, send away, crash and come back."""

import random
from collections import defaultdict

import pytest

from sublet.platform.calls.dispatch import Dispatcher
from sublet.protocol.events import (
    Aborted,
    Declined,
    Finish,
    Generated,
    LoadReport,
    Start,
    Token,
    is_last,
)
from sublet.protocol.requests import Abort, Recall, decode_input
from tests.support.workers import PROMPT, new_stream


def events_of(stream):
    return [event for _, event in stream._backlog.take()]


class Workers:
    """A token is its position, so a lost or repeated one shows."""

    def __init__(self, seed, wait_s=60):
        self.draw = random.Random(seed)
        self.running, self.recalled = defaultdict(dict), []
        self.dispatcher = Dispatcher(self.take, wait_s)

    def start(self, name, device="cpu"):
        self.dispatcher.receive(name, [LoadReport(device=device, spare=2)])

    def call(self, id, **fields):
        self.dispatcher.start([stream := new_stream(id, **fields)])
        return stream

    def crash(self, name):
        self.running[name].clear()
        self.dispatcher.lost(name, has_crashed=True)

    def take(self, name, command):
        running = self.running[name]
        if isinstance(command, Abort):
            running[command.id][2] = True
        elif isinstance(command, Recall):
            self.recalled.append((name, command.id))
        else:
            [offer], max_tokens = command.offers, decode_input(command.input).max_tokens
            assert not any(offer.id in others for others in self.running.values())
            running[offer.id] = [offer, len(offer.generated), False, max_tokens]

    def step(self, name):
        for id, state in list(self.running[name].items()):
            offer, count, is_cancelled, max_tokens = state
            is_new, cached = count == len(offer.generated), 16 if offer.generated else 3
            if self.draw.random() < (0.5 if is_new and offer.may_decline else 0.01):
                event = Declined(id, self.draw.random())
            elif is_cancelled:
                event = Aborted(id, Finish("cancelled"))
            else:
                event, state[1] = Generated(id, [Token(count)]), count + 1
                if is_new:
                    event.start = Start(False, 0, 0, 0, cached)
                if state[1] == max_tokens:
                    event.finish = Finish("length", len(PROMPT), cached)
            if is_last(event):
                del self.running[name][id]
            self.dispatcher.receive(name, [event])


@pytest.mark.parametrize("seed", range(20))
def test_every_request_ends_once_with_each_token_once_and_its_first_cache_count(seed):
    workers, streams = Workers(seed), []
    draw, dispatcher = workers.draw, workers.dispatcher
    while len(streams) < 40 or dispatcher.streams:
        name, chance = draw.choice("xyz"), draw.random()
        if chance < 0.05 and len(streams) < 40:
            streams.append(workers.call(str(len(streams))))
        elif chance < 0.06:
            workers.crash(name)
        elif chance < 0.07 and streams:
            dispatcher.cancel([draw.choice(streams)])
        elif chance < 0.2:
            workers.start(name)
        else:
            workers.step(name)
    for stream in streams:
        *earlier, last = events = events_of(stream)
        generated = [event for event in events if isinstance(event, Generated)]
        tokens = [token.id for event in generated for token in event.tokens]
        assert last.finish and not any(event.finish for event in earlier)
        assert tokens == list(range(30 if last.finish.reason == "length" else len(tokens)))
        assert sum(event.start is not None for event in generated) == bool(tokens)
        assert not last.finish.failure or "kept stopping" in last.finish.failure.message
        counts = last.finish.input_tokens, last.finish.cached_tokens, last.finish.output_tokens
        assert counts == ((len(PROMPT), 3, len(tokens)) if tokens else (0, 0, 0))
    assert dispatcher.failovers and not dispatcher.pending


def test_a_version_that_was_present_at_two_crashes_is_a_suspect_until_it_answers():
    workers = Workers(0)

    def is_suspect(id):
        workers.start("x")
        stream = workers.call(id, max_tokens=1)
        return stream, workers.running["x"][stream.id][0].is_suspect

    for id in "ab":
        stream, was_suspect = is_suspect(id)
        workers.crash("x")
        workers.dispatcher.cancel([stream])
        assert not was_suspect
    assert is_suspect("c")[1]
    workers.step("x")
    assert not is_suspect("d")[1]


@pytest.mark.parametrize(
    ("need", "device", "cause"),
    [({"isolated": True}, "cuda", "a cpu worker"), ({"needs_vllm": True}, "cpu", "a vllm worker")],
)
def test_a_call_that_no_worker_can_run_is_held_and_then_refused(need, device, cause):
    workers = Workers(0, wait_s=0)
    workers.start("x", device)
    stream = workers.call("a", **need)
    assert list(workers.dispatcher.pending) == [stream.id]
    workers.dispatcher.review()
    [event] = events_of(stream)
    assert cause in event.finish.failure.message


def test_a_queued_call_is_recalled_for_a_worker_with_room_and_goes_there():
    workers = Workers(0)
    workers.start("busy")
    streams = [workers.call(str(number)) for number in range(5)]
    assert not workers.recalled
    workers.start("new")
    assert workers.recalled == [("busy", stream.id) for stream in streams[:2]]
    del workers.running["busy"][streams[0].id]
    workers.dispatcher.receive("busy", [Declined(streams[0].id, 0.0)])
    assert [stream.worker for stream in streams] == ["new", *["busy"] * 4]
