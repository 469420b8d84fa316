"""Seeded runs of the dispatcher against workers that decline, send away, crash and come back."""

import asyncio
import random
from collections import defaultdict

import pytest

from sublet.platform.calls.dispatch import Dispatcher
from sublet.protocol.messages import (
    Cancel,
    Finish,
    Generate,
    LoadReport,
    Output,
    Start,
    Target,
    Tenant,
)

START = Start(False, 0, 0, 0)
PROMPT = [1] * 20


def command(id, target="t", max_tokens=30, **fields):
    target = Target(id=target, model="m", tokenizer="", keep_alive_s=1, **fields)
    return Generate(
        id=id, tenant=Tenant(id="a"), target=target, prompt=PROMPT, max_tokens=max_tokens
    )


def outputs_of(generation):
    return asyncio.run(asyncio.wait_for(generation.next(), 5))


class Workers:
    """A token is its position, so a lost or repeated one shows."""

    def __init__(self, seed, wait_s=60):
        self.draw = random.Random(seed)
        self.running = defaultdict(dict)
        self.dispatcher = Dispatcher(self.take, wait_s)

    def start(self, name, device="cpu"):
        self.dispatcher.receive(name, LoadReport(device=device, spare=2))

    def crash(self, name):
        self.running[name].clear()
        self.dispatcher.lost(name, has_crashed=True)

    def take(self, name, command):
        running = self.running[name]
        if isinstance(command, Cancel):
            running[command.id][2] = True
        else:
            assert not any(command.id in others for others in self.running.values())
            running[command.id] = [command, len(command.generated), False]

    def step(self, name):
        for id, state in list(self.running[name].items()):
            command, count, is_cancelled = state
            is_new, output = count == len(command.generated), Output(id=id)
            if self.draw.random() < (0.5 if is_new and command.may_decline else 0.01):
                output.harm_s = self.draw.random()
            elif is_cancelled:
                output.finish = Finish("cancelled")
            else:
                output.token, state[1] = count, count + 1
                if is_new:
                    output.start, output.cached_tokens = START, 16 if count else 3
                if state[1] == command.max_tokens:
                    output.finish = Finish("length", len(PROMPT), 16 if command.generated else 3)
            if output.finish or output.harm_s is not None:
                del self.running[name][id]
            self.dispatcher.receive(name, [output])


@pytest.mark.parametrize("seed", range(20))
def test_every_request_ends_once_with_each_token_once_and_its_first_cache_count(seed):
    workers, generations = Workers(seed), []
    draw, dispatcher = workers.draw, workers.dispatcher
    while len(generations) < 40 or dispatcher.choices:
        name, chance = draw.choice("xyz"), draw.random()
        if chance < 0.05 and len(generations) < 40:
            generations.append(dispatcher.generate([command(str(len(generations)))]))
        elif chance < 0.06:
            workers.crash(name)
        elif chance < 0.07 and generations:
            draw.choice(generations).cancel()
        elif chance < 0.2:
            workers.start(name)
        else:
            workers.step(name)
    for generation in generations:
        *earlier, last = outputs = outputs_of(generation)
        tokens = [output.token for output in outputs if output.token is not None]
        assert last.finish and not any(output.finish for output in earlier)
        assert tokens == list(range(30 if last.finish.reason == "length" else len(tokens)))
        assert sum(output.start is not None for output in outputs) == bool(tokens)
        assert not last.finish.failure or "kept stopping" in last.finish.failure.message
        counts = last.finish.input_tokens, last.finish.cached_tokens, last.finish.output_tokens
        assert counts == ((len(PROMPT), 3, len(tokens)) if tokens else (0, 0, 0))
    assert dispatcher.failovers and not dispatcher.pending


def test_a_version_that_was_present_at_two_crashes_is_a_suspect_until_it_answers():
    workers = Workers(0)

    def is_suspect(id):
        workers.start("x")
        generation = workers.dispatcher.generate([command(id, max_tokens=1)])
        return generation, workers.running["x"][id][0].is_suspect

    for id in "ab":
        generation, was_suspect = is_suspect(id)
        workers.crash("x")
        generation.cancel()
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
    generation = workers.dispatcher.generate([command("a", **need)])
    assert list(workers.dispatcher.pending) == ["a"]
    workers.dispatcher.review()
    [output] = outputs_of(generation)
    assert cause in output.finish.failure.message
