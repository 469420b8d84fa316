"""The real step loop in tight memory, disturbed at random wherever a pass yields."""

import contextlib
import json
import os
import queue
import random
import signal
import time
from collections import defaultdict
from unittest.mock import Mock

import numpy as np
import pytest
from msgspec.structs import replace

from sublet.allocator.cache.swap import Swap
from sublet.allocator.residency.memory import Memory
from sublet.allocator.speculation import Proposal
from sublet.cpu_backend.device import CpuDevice
from sublet.cpu_backend.ops import NativeOps
from sublet.deltas.lora import pack_adapter
from sublet.engine import request_table
from sublet.engine.drafter import Drafter
from sublet.engine.request_state import Session
from sublet.engine.runner import ModelRunner
from sublet.engine.step import Sampled
from sublet.loader.models import pack_model
from sublet.protocol.requests import Abort, Target, Tenant
from sublet.protocol.sampling import Restrictions, Sampling
from sublet.protocol.slo import TIERS, Slo, Workflow
from sublet.settings import Settings
from sublet.store.artifacts import FolderArtifacts
from sublet.text.config_build import pack_text
from sublet.worker import copier, model_registry
from sublet.worker.model_registry import ModelRegistry
from sublet.worker.profiles import Profiler
from testbed import models
from tests.support.workers import OneChoice, native_loop, received

CALLS, MOST_IN_FLIGHT = 80, 12
TIGHT_BYTES, PROCESS_BYTES = 800_000, 20_000
LAYER_EMBEDDINGS_BYTES = 450_000
TIMEOUT_S = 60
# Paged, windowed, recurrent, and shared between layers.
CACHE_KINDS = ["llama", "gemma3_text", "lfm2", "qwen3_5_text", "gemma4_text"]
LONGROPE = "phi3"  # the longest calls outgrow its short context
# Among few tokens, an answer often repeats itself, and as often does not.
FEW_TOKENS = dict.fromkeys(range(70, 73), 30.0)
NO_REPEATS = Restrictions(vocab_size=models.VOCAB_SIZE, bad_tokens={(70,): [70], (71, 72): [71]})
SLOS = [Slo(), Slo(), Slo(ttft_ms=1, tbt_ms=1), Slo(deadline_ms=50), Slo(ttft_ms=20, strict=True)]


@pytest.fixture(scope="module")
def family(request):
    return getattr(request, "param", "llama")


@pytest.fixture(scope="module")
def artifacts(family, tmp_path_factory):
    return FolderArtifacts(tmp_path_factory.mktemp("artifacts"))


@pytest.fixture(scope="module")
def targets(family, artifacts, tmp_path_factory):
    backbone = models.tiny_model(tmp_path_factory.mktemp("m"), family)
    model = pack_model(backbone, "exact", artifacts, lambda _: None)[0].digest
    tokenizer = pack_text(backbone, artifacts, models.VOCAB_SIZE, None).tokenizer
    folders = [models.tiny_adapter(tmp_path_factory.mktemp("a"), backbone, seed=n) for n in (1, 2)]
    first, second = (pack_adapter(folder, model, artifacts)[0].digest for folder in folders)
    # Its index is whole, so it fails only when it is loaded.
    damaged, content = "0" * 64, bytearray(artifacts.path(first).read_bytes())
    content[100] ^= 1
    artifacts.path(damaged).write_bytes(content)
    bare = Target(id="bare", model=model, tokenizer=tokenizer, keep_alive_s=60)
    return [
        bare,
        replace(bare, id="kept", variant=first),
        replace(bare, id="brief", variant=second, keep_alive_s=0),
        replace(bare, id="isolated", variant=second, isolated=True),
        replace(bare, id="damaged", variant=damaged),
    ]


@pytest.fixture(autouse=True)
def tiny_scale(monkeypatch):
    """Have a tiny model swap, yield in its own process, and compete with processes for memory."""
    monkeypatch.setattr(Swap, "pays_for", lambda _, runner: runner.kv.swaps)
    monkeypatch.setattr(model_registry, "PROCESS_BYTES", PROCESS_BYTES)
    monkeypatch.setattr(model_registry, "TEMPLATE_BYTES", PROCESS_BYTES)
    monkeypatch.setattr(copier, "DISK_RESERVE_BYTES", 0)


def random_calls(rng, targets):
    stems = [rng.choices(range(models.VOCAB_SIZE), k=300) for _ in range(3)]
    for number in range(CALLS):
        scores = rng.random() < 0.2
        yield OneChoice(
            id=str(number),
            tenant=Tenant(id=rng.choice("ab")),
            target=rng.choices(targets, weights=(6, 6, 3, 4, 1))[0],
            prompt=rng.choice(stems)[: rng.choice((1, 2, 16, 17, 33, 100, 200, 300))],
            max_tokens=rng.choice((0, 1, 20, 60) if scores else (1, 20, 60)),
            sampling=Sampling(
                seed=number,
                repetition_penalty=rng.choice((1, 1.2)),
                logit_bias=FEW_TOKENS if number % 2 else {},
            ),
            restrictions=NO_REPEATS if number % 4 == 1 else None,
            top_logprobs=1,
            score_prompt=scores,
            tier=rng.choice(TIERS),
            slo=rng.choice(SLOS),
            workflow=rng.choice((None, None, Workflow(str(number // 9), 500))),
        )


class Gateway:
    """Runs a loop on this thread, and acts each time that the loop listens."""

    def __init__(self, artifacts, calls, most_in_flight, **settings):
        self.loop = native_loop(CpuDevice(None, 1), artifacts, Settings(**settings))
        self.outputs = defaultdict(list)
        self.sessions = [Session()]
        self._unsent, self._most_in_flight = calls[::-1], most_in_flight
        self._target_ids = [call.target.id for call in calls]

    def run(self, disturb=lambda: None):
        end_s = time.monotonic() + TIMEOUT_S

        def act():
            assert time.monotonic() < end_s, "the loop is stuck, or memory has leaked"
            if self._unsent and len(self.sessions[-1].requests) < self._most_in_flight:
                self.loop.obey(self.sessions[-1], [self._unsent.pop().command()])
            if any(session.requests for session in self.sessions):
                disturb()
            elif not self._unsent and self._is_emptied():
                self.loop.stop()
                return
            self.loop.engine.inbox.post(act)

        self.loop.engine.inbox.post(act)
        self.loop.run()
        for session in self.sessions:
            while not session.outbox.empty():
                for id, output in received(session):
                    self.outputs[id].append(output)
        return self.outputs

    def _is_emptied(self):
        """With every function deleted, a leaked pin or block would keep something in memory."""
        self.loop.engine.release(self._target_ids, None)
        status = self.loop.engine.status(None)
        self.counters = status.counters
        time.sleep(1e-3)
        return status.resident_bytes <= PROCESS_BYTES and not status.kv_bytes + status.swap_bytes


def disturb(gateway, rng, targets):
    loop, session = gateway.loop, gateway.sessions[-1]
    status = loop.engine.status(None)
    assert status.resident_bytes + status.kv_bytes + status.reserved_bytes <= status.memory_bytes
    if not status.running or any(one.state == "loading" for one in status.instances):
        time.sleep(1e-4)  # lets the loader and the copier run
    if rng.random() < 0.003 and session.requests:
        loop.obey(session, [Abort(rng.choice(list(session.requests)))])
    if rng.random() < 0.0001:
        loop.hang_up(session)
        gateway.sessions.append(Session())
    if rng.random() < 0.001:
        loop.engine.release([rng.choice(targets).id], None)
    if rng.random() < 0.001 and (pids := [one.pid for one in status.instances if one.pid]):
        with contextlib.suppress(ProcessLookupError):
            os.kill(rng.choice(pids), signal.SIGKILL)
    if status.reserved_bytes and rng.random() < 0.02:
        loop.engine.unreserve(status.reserved_bytes)
    elif rng.random() < 0.002:
        loop.engine.reserve(TIGHT_BYTES // 8)


def answer_of(outputs):
    return [(o.token, o.score, o.prompt_scores, o.text) for o in outputs if o.token is not None]


@pytest.mark.parametrize(
    ("seed", "family"), list(enumerate([*CACHE_KINDS, LONGROPE])), indirect=["family"]
)
def test_disturbed_requests_end_once_with_the_same_tokens_and_counts(
    seed, family, artifacts, targets, tmp_path
):
    rng = random.Random(seed)
    calls = list(random_calls(rng, targets))
    plain = [replace(c, slo=Slo(), target=replace(c.target, isolated=False)) for c in calls]
    alone = Gateway(artifacts, plain, 1, data=str(tmp_path), memory="64MB", speculation="off").run()
    memory_bytes = TIGHT_BYTES + LAYER_EMBEDDINGS_BYTES * (family == "gemma4_text")
    settings = {"data": str(tmp_path), "memory": str(memory_bytes), "swap": "1MB"}
    gateway = Gateway(artifacts, calls, MOST_IN_FLIGHT, **settings)
    disturbed = gateway.run(lambda: disturb(gateway, rng, targets))

    completed = 0
    for call in calls:
        outputs, wanted = disturbed[call.id], alone[call.id]
        *earlier, finish = (output.finish for output in outputs)
        assert finish and not any(earlier)
        answer = answer_of(outputs)
        assert answer == answer_of(wanted)[: len(answer)]
        assert finish.output_tokens == len(answer)
        assert finish.cached_tokens <= finish.input_tokens <= len(call.prompt)
        if finish.failure:
            assert (
                call.target.id == "damaged"
                or (call.slo.strict and finish.failure.kind == "Overloaded")
                or (call.target.isolated and finish.failure.code == "instance_crashed")
            ), finish.failure
        elif finish.reason == "length":
            completed += 1
            assert (finish.input_tokens, len(answer)) == (len(call.prompt), call.max_tokens)
            assert outputs[0].prompt_scores == wanted[0].prompt_scores
    assert completed > CALLS // 4
    assert gateway.counters["preemptions"] and gateway.counters["swapped_out_bytes"]


@pytest.mark.parametrize("family", CACHE_KINDS, indirect=True)
def test_speculation_changes_no_token_text_or_log_probability(artifacts, targets, tmp_path):
    rng, calls = random.Random(0), []
    for number in range(24):
        sampling = Sampling(
            seed=number % 6,  # so that some find their answer in the history
            temperature=rng.choice((0, 1, 1)),
            frequency_penalty=rng.choice((0, 0, 0.2)),
            logit_bias=FEW_TOKENS,
        )
        [call] = calls_to(rng.choice(targets[1:4:2]), 1, sampling=sampling, top_logprobs=2)
        stop = rng.choice(([], [letter * 4 for letter in "defgh"]))
        calls.append(replace(call, id=str(number), stop=stop, max_tokens=rng.randrange(1, 90)))
    gateway = Gateway(artifacts, calls, 2, data=str(tmp_path))
    drafted = gateway.run()
    plain = Gateway(artifacts, calls, 8, data=str(tmp_path), speculation="off")
    for id, outputs in plain.run().items():
        assert answer_of(drafted[id]) == answer_of(outputs)
        assert drafted[id][-1].finish.output_tokens == len(outputs)
    assert 100 < gateway.counters["accepted_tokens"] < gateway.counters["drafted_tokens"] - 100
    assert "drafted_tokens" not in plain.counters
    assert {outputs[-1].finish.reason for outputs in drafted.values()} == {"stop", "length"}


def test_a_drafted_token_that_overflows_fails_nothing(artifacts, targets, tmp_path, monkeypatch):
    def poisoned(self, tokens, layer, segments):
        rows = embed(self, tokens, layer, segments)
        rows.numpy()[np.equal(tokens, 9)] = np.nan
        return rows

    calls, embed = calls_to(targets[0], 1, sampling=Sampling(logit_bias={9: -100})), NativeOps.embed
    expected = Gateway(artifacts, calls, 1, data=str(tmp_path), speculation="off").run()["0"]
    monkeypatch.setattr(NativeOps, "embed", poisoned)
    monkeypatch.setattr(Drafter, "propose", lambda *_: Proposal([9], [0.99]))
    gateway = Gateway(artifacts, calls, 1, data=str(tmp_path))
    assert answer_of(gateway.run()["0"]) == answer_of(expected)
    assert gateway.counters["drafted_tokens"]


def calls_to(target, count, **fields):
    tenant, sampling = Tenant(id="a"), Sampling(seed=1)
    plain = OneChoice(
        id="", tenant=tenant, target=target, prompt=[5, 6], max_tokens=40, sampling=sampling
    )
    return [replace(plain, id=str(number), **fields) for number in range(count)]


@pytest.mark.parametrize("target", [1, 3], ids=["shared", "isolated"])
def test_a_request_that_raises_in_the_engine_fails_alone(artifacts, targets, tmp_path, target):
    calls = calls_to(targets[target], 4)
    calls[2] = replace(calls[2], prompt=[models.VOCAB_SIZE])  # a gateway would have refused it
    outputs = Gateway(artifacts, calls, 4, data=str(tmp_path)).run()
    assert [outputs[call.id][-1].finish.reason for call in calls] == ["length"] * 2 + [
        "error",
        "length",
    ]
    assert answer_of(outputs["0"]) == answer_of(outputs["3"])


def test_an_instance_that_waited_for_a_template_that_failed_is_unavailable(artifacts, targets):
    memory, loads = Memory(10**8), queue.SimpleQueue()
    registry = ModelRegistry(CpuDevice(None, 1), artifacts, memory, Mock(), loads.put, Mock())
    memory.load(registry.describe("a", targets[3]).runner)
    registry.follow_decisions()
    registry.close()
    assert loads.get_nowait().error.code == "service_unavailable"


@pytest.mark.parametrize("family", CACHE_KINDS, indirect=True)
def test_a_request_resumes_from_tokens_that_were_delivered_elsewhere(artifacts, targets, tmp_path):
    def outputs(**fields):
        return Gateway(artifacts, calls_to(targets[1], 1, **fields), 1, data=str(tmp_path)).run()[
            "0"
        ]

    whole = outputs()
    rest = outputs(generated=[output.token for output in whole[:25]])
    assert answer_of(rest) == answer_of(whole[25:])
    assert [output.text_offset for output in rest] == [output.text_offset for output in whole[25:]]
    assert rest[-1].finish.output_tokens == 15


@pytest.mark.parametrize(
    ("fields", "sizes"),
    [({}, [1, 39]), ({"tier": "priority"}, [1] * 40), ({"slo": Slo(tbt_ms=50)}, [1] * 40)],
)
def test_tokens_in_mid_answer_share_a_message_unless_they_are_urgent(
    artifacts, targets, tmp_path, monkeypatch, fields, sizes
):
    monkeypatch.setattr(request_table, "HOLD_S", TIMEOUT_S)
    loop = native_loop(CpuDevice(None, 1), artifacts, Settings(data=str(tmp_path), memory="64MB"))
    loop.obey(session := Session(), [calls_to(targets[0], 1, **fields)[0].command()])
    loop.stop()
    loop.run()
    assert [len(session.outbox.get()) for _ in range(session.outbox.qsize())] == sizes


def test_a_resumed_answer_that_has_outgrown_this_worker_is_refused(artifacts, targets, tmp_path):
    calls = calls_to(targets[0], 1, max_tokens=9000, open_ended=True, generated=[7] * 8000)
    [output] = Gateway(artifacts, calls, 1, data=str(tmp_path), memory="600KB").run()["0"]
    assert output.finish.failure.code == "context_length_exceeded"


def test_a_suspect_may_be_cancelled_while_a_release_is_awaited(artifacts, targets, tmp_path):
    loop = native_loop(CpuDevice(None, 1), artifacts, Settings(data=str(tmp_path), memory="64MB"))
    loop.obey(session := Session(), [calls_to(targets[0], 1, is_suspect=True)[0].command()])
    loop.engine._memory.released(-(10**9))
    loop.engine.inbox.post(lambda: loop.obey(session, [Abort("0")]))
    loop.engine.inbox.post(lambda: loop.engine._memory.released(10**9))
    loop.stop()
    loop.run()
    assert [output.finish.reason for _, output in received(session)] == ["cancelled"]


def test_an_answer_ends_at_its_share_of_the_bytes_even_after_a_move(artifacts, targets, tmp_path):
    def outputs(**fields):
        calls = calls_to(targets[0], 1, max_text_bytes=30, **fields)
        return Gateway(artifacts, calls, 1, data=str(tmp_path)).run()["0"]

    whole = outputs()
    sizes = [len(json.dumps(output.text, ensure_ascii=False).encode()) - 2 for output in whole]
    assert sum(sizes[:-1]) <= 30 < sum(sizes) and whole[-1].finish.reason == "length"
    assert answer_of(outputs(generated=[output.token for output in whole[:3]])) == answer_of(
        whole[3:]
    )


def test_a_request_that_cannot_be_read_fails_alone(artifacts, targets, tmp_path):
    calls = calls_to(targets[0], 2)
    calls[0] = replace(calls[0], max_tokens="many")
    outputs = Gateway(artifacts, calls, 2, data=str(tmp_path)).run()
    assert [outputs[call.id][-1].finish.reason for call in calls] == ["error", "length"]


def test_a_step_may_give_several_tokens_and_only_those_up_to_a_stop_count(
    artifacts, targets, tmp_path, monkeypatch
):
    def thrice(self, slices):
        yield
        return [Sampled([10, 11, 12]) for _ in slices]

    monkeypatch.setattr(ModelRunner, "run", thrice)
    monkeypatch.setattr(Profiler, "advance", lambda *_: False)
    calls = calls_to(targets[0], 2, max_tokens=5)
    calls[1] = replace(calls[1], stop_tokens=[11])
    outputs = Gateway(artifacts, calls, 2, data=str(tmp_path)).run()
    tokens = [[output.token for output in outputs[call.id]] for call in calls]
    assert tokens == [[10, 11, 12, 10, 11], [10, 11]]
    assert [outputs[call.id][-1].finish.output_tokens for call in calls] == [5, 2]
