"""Constrained requests in a real step loop: resumed, stalled, crashed and failing."""

import contextlib
import itertools
import json
import os
import random
import signal
import threading
import time

import jsonschema
import pytest
from msgspec.structs import replace

from sublet.cpu_backend.device import CpuDevice
from sublet.engine.request_state import Session
from sublet.loader.models import pack_model
from sublet.protocol.requests import Target, Tenant
from sublet.protocol.sampling import Restrictions, Sampling
from sublet.settings import Settings
from sublet.store.artifacts import FolderArtifacts
from sublet.text.chat import Chat, Constraint
from sublet.text.config_build import pack_text
from sublet.text.grammar import grammar_of
from sublet.text.layout import PLAIN
from sublet.worker.grammar import mask_process
from sublet.worker.grammar.masks import Matchers
from testbed import models
from testbed.server import wait_until
from tests.support.tools import CITY
from tests.support.workers import OneChoice, native_loop, received

CITIES = {"type": "array", "items": CITY, "minItems": 3, "maxItems": 3, "$defs": CITY["$defs"]}


class Worker:
    def __init__(self, folder, checkpoint, **settings):
        artifacts = FolderArtifacts(folder)
        model = pack_model(checkpoint, "exact", artifacts, lambda _: None)[0].digest
        tokenizer = pack_text(checkpoint, artifacts, models.VOCAB_SIZE, None).tokenizer
        self.loop = native_loop(
            CpuDevice(None, 1), artifacts, Settings(data=str(folder), memory="64MB", **settings)
        )
        self.call = OneChoice(
            id="a",
            tenant=Tenant(id="a"),
            target=Target(id="bare", model=model, tokenizer=tokenizer, keep_alive_s=60),
            prompt=[5, 6, 7],
            max_tokens=500,
            sampling=Sampling(seed=1),
            end_tokens=[models.END_ID, models.PAD_ID],
            grammar=grammar_of(Chat([], constraint=Constraint(CITIES)), PLAIN, adds_space=False),
        )

    def start(self, **changes):
        """The request's outputs, as they come."""
        session = Session()
        self.loop.engine.inbox.ask(
            lambda: self.loop.obey(session, [replace(self.call, **changes).command()])
        )

        def outputs():
            while True:
                for _, output in received(session):
                    yield output
                    if output.finish:
                        return

        return outputs()

    def signal(self, tenant, number):
        matchers = self.loop.engine._masks._lanes[tenant].matchers
        os.kill(matchers._process._process.pid, number)


@contextlib.contextmanager
def running(worker):
    thread = threading.Thread(target=worker.loop.run, daemon=True)
    thread.start()
    yield worker
    worker.loop.stop()
    thread.join()


@pytest.fixture(scope="module")
def worker(tiny_llama, tmp_path_factory):
    with running(Worker(tmp_path_factory.mktemp("worker"), tiny_llama)) as worker:
        yield worker


@pytest.fixture(scope="module")
def plain(tiny_llama, tmp_path_factory):
    with running(Worker(tmp_path_factory.mktemp("plain"), tiny_llama, speculation="off")) as worker:
        yield worker


@pytest.fixture(scope="module")
def expected(plain):
    outputs = list(plain.start())
    jsonschema.validate(json.loads("".join(output.text for output in outputs)), CITIES)
    assert outputs[-1].finish.reason == "stop"
    return tokens_of(outputs)


def tokens_of(outputs):
    return [output.token for output in outputs]


def test_a_request_that_arrives_with_tokens_goes_on_from_them(worker, expected):
    for count in (1, 30, len(expected) - 1):
        assert tokens_of(worker.start(generated=expected[:count])) == expected[count:]


@pytest.mark.parametrize("isolated", [False, True])
def test_restrictions_hold_with_drafts_and_from_any_token_on(worker, plain, isolated):
    """The stop string comes early, and counts only after `min_tokens`."""
    letters = Constraint("[a-d]*", "regex")
    a, b, c, d = range(67, 71)
    banned = {(): [d], (a, a): [a], (b, c, b): [c]}
    fields = {
        "grammar": grammar_of(Chat([], constraint=letters), PLAIN, adds_space=False),
        "restrictions": Restrictions(
            vocab_size=models.VOCAB_SIZE, bad_tokens=banned, min_tokens=60
        ),
        "sampling": Sampling(seed=1, logit_bias={a: 30, b: 30, c: 30, d: 50}),
        "stop": ["ab"],
    }
    outputs = list(plain.start(**fields))
    text = "".join(output.text for output in outputs)
    assert len(outputs) > 60 and "ab" in text and outputs[-1].finish.stop_reason == "ab"
    assert not any(word in text for word in ("d", "aaa", "bcbc"))
    fields["target"] = replace(worker.call.target, isolated=isolated, id=f"restricted-{isolated}")
    before = worker.loop.engine.scheduler.counters["accepted_tokens"]
    for count in (0, 0, *range(1, len(outputs), 7)):
        rest = list(worker.start(generated=tokens_of(outputs[:count]), **fields))
        assert [(o.token, o.text) for o in rest] == [(o.token, o.text) for o in outputs[count:]]
    assert worker.loop.engine.scheduler.counters["accepted_tokens"] > before


@pytest.mark.parametrize("isolated", [False, True])
def test_drafts_under_a_grammar_change_nothing(worker, plain, isolated):
    counters, target = worker.loop.engine.scheduler.counters, worker.call.target
    before = counters.copy()
    for seed in (2, 3, 4, 2):
        fields = {"sampling": Sampling(seed=seed), "top_logprobs": 1, "max_tokens": 150}
        ours = worker.start(target=replace(target, id=str(isolated), isolated=isolated), **fields)
        assert [(o.token, o.score) for o in ours] == [
            (o.token, o.score) for o in plain.start(**fields)
        ]
    assert 0 < (counters - before)["accepted_tokens"] < (counters - before)["drafted_tokens"]


def test_a_mask_that_misses_its_pass_costs_only_that_pass(worker, expected, monkeypatch):
    def sometimes_late(*arguments):
        time.sleep(0.02 * (next(rounds) % 5 == 4))
        return ask(*arguments)

    ask, rounds = Matchers._ask, itertools.count()
    monkeypatch.setattr(Matchers, "_ask", sometimes_late)
    assert tokens_of(worker.start(tenant=Tenant(id="late"))) == expected


def test_a_tenant_s_stalled_grammar_holds_up_nobody_else(worker, expected):
    worker.signal("a", signal.SIGSTOP)
    try:
        stalled = worker.start()
        assert tokens_of(worker.start(id="b", tenant=Tenant(id="b"))) == expected
        assert len(list(worker.start(id="c", grammar=None, max_tokens=5, end_tokens=[]))) == 5
    finally:
        worker.signal("a", signal.SIGCONT)
    assert tokens_of(stalled) == expected


def test_answers_outlive_the_process_of_their_masks(worker, expected):
    first, second = worker.start(), worker.start(id="b")
    begun = [next(first)]
    worker.signal("a", signal.SIGKILL)
    assert tokens_of([*begun, *first]) == tokens_of(second) == expected


def test_a_grammar_that_fails_in_mid_answer_fails_alone(worker, expected):
    dead_end = f'%llguidance {{"no_forcing": true}}\nstart: "ab" <[{models.VOCAB_SIZE}]> "c"'
    good, bad = worker.start(), list(worker.start(id="b", grammar=dead_end))
    assert "".join(output.text for output in bad) == "ab"
    assert bad[-1].finish.failure.code == "grammar_failed"
    assert tokens_of(good) == expected


def test_masks_arrive_whole_while_their_keys_are_reused():
    masks = [bytes([number % 256, number // 256]) for number in range(2 * mask_process.KEPT_MASKS)]
    sent, sender = random.Random(0).choices(masks, k=5000), mask_process.Grammars()
    replies = [sender._keyed(mask) for mask in sent]
    assert list(map(Matchers(None)._mask, replies)) == sent
    assert sum(mask is None for _, mask in replies) > 1000


def test_a_tenant_s_process_ends_with_the_keep_alive(worker):
    brief = replace(worker.call.target, id="brief", keep_alive_s=0.2)
    outputs = worker.start(tenant=Tenant(id="brief"), target=brief)
    next(outputs)
    process = worker.loop.engine._masks._lanes["brief"].matchers._process._process
    list(outputs)
    wait_until(lambda: process.returncode is not None)
