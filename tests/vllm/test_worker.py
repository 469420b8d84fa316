"""The worker's real loop, with standin.py as its vLLM."""

import contextlib
import itertools
import os
import signal
import threading
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from sublet import limits
from sublet.allocator import slots
from sublet.allocator.residency import memory
from sublet.deltas.lora import pack_adapter
from sublet.engine.request_state import Session
from sublet.errors import SubletError
from sublet.loader.models import pack_model
from sublet.loader.packed import PackedFile
from sublet.protocol.requests import Abort, Target, Tenant
from sublet.protocol.sampling import Restrictions, Sampling
from sublet.protocol.slo import Slo
from sublet.settings import Settings
from sublet.store.artifacts import FolderArtifacts
from sublet.text.config_build import pack_text
from sublet.text.detokenizer import Detokenizer, Vocabulary
from sublet.vllm_backend import engine, hosts, setup
from sublet.worker.loop import WorkerLoop
from testbed import models
from testbed.server import is_gone, wait_until
from tests.support.vllm import StandIn
from tests.support.workers import OneChoice, received
from tests.vllm.standin import HELD_AFTER, MAX_TOKENS, greedy

PROMPT = list(range(10, 50))
GREEDY = Sampling(temperature=0)


@pytest.fixture(scope="module")
def artifacts(tmp_path_factory):
    return FolderArtifacts(tmp_path_factory.mktemp("artifacts"))


@pytest.fixture(scope="module")
def targets(tiny_llama, artifacts, tmp_path_factory):
    model = pack_model(tiny_llama, "exact", artifacts, lambda _: None)[0].digest
    tokenizer = pack_text(tiny_llama, artifacts, models.VOCAB_SIZE, None).tokenizer
    found = {"bare": Target(id="bare", model=model, tokenizer=tokenizer, keep_alive_s=60)}
    for name, options in {"lora": {}, "other": {"seed": 1}, "dora": {"use_dora": True}}.items():
        folder = models.tiny_adapter(tmp_path_factory.mktemp(name), tiny_llama, **options)
        variant = pack_adapter(folder, model, artifacts)[0].digest
        found[name] = replace(found["bare"], id=name, variant=variant)
    return found


class Worker:
    def __init__(self, loop, vllm, targets):
        self.loop, self.vllm, self._targets = loop, vllm, targets
        self._session, self._outputs, self._ids = Session(), defaultdict(list), itertools.count()

    def send(self, target="bare", tenant="a", keep_alive_s=60, cap=None, **fields):
        fields = {"prompt": PROMPT, "max_tokens": 8, "sampling": GREEDY} | fields
        command = OneChoice(
            id=str(next(self._ids)),
            tenant=Tenant(id=tenant, max_resident_bytes=cap),
            target=replace(self._targets[target], keep_alive_s=keep_alive_s),
            **fields,
        )
        self.loop.engine.inbox.ask(partial(self.loop.obey, self._session, [command.command()]))
        return command.id

    def declines(self, target="bare", **fields):
        """Whether it would, if another worker could take the call."""
        before = self.status().counters.get("declined", 0)
        id = self.send(target, may_decline=True, **fields)
        if self.status().counters.get("declined", 0) > before:
            return True
        self.finish(id)
        return False

    def cancel(self, id):
        self.loop.engine.inbox.post(partial(self.loop.obey, self._session, [Abort(id)]))

    def until(self, id, count=None):
        """Its outputs, once there are so many or it has finished."""
        outputs = self._outputs[id]
        while len(outputs) != count and not (outputs and outputs[-1].finish):
            for sender, output in received(self._session):
                self._outputs[sender].append(output)
        return outputs

    def tokens(self, id):
        return [output.token for output in self.until(id) if output.token is not None]

    def finish(self, id):
        return self.until(id)[-1].finish

    def held(self, *arguments, **fields):
        self.vllm.switch("hold")
        id = self.send(*arguments, **fields)
        assert len(self.until(id, HELD_AFTER)) == HELD_AFTER
        return id

    def status(self):
        return self.loop.engine.inbox.ask(partial(self.loop.engine.status, None))


@pytest.fixture
def start(tmp_path, artifacts, targets, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(engine, "REVIEW_EVERY_S", 0.02)
    vllm = StandIn(tmp_path)
    with contextlib.ExitStack() as stack:

        def start(flags="", memory="64GiB"):
            chosen = {"vllm_command": vllm.command, "vllm_flags": f"{vllm.flags} {flags}"}
            settings = Settings(data=".", memory=memory, **chosen)
            loop = WorkerLoop(engine.VllmEngine(artifacts, settings), artifacts)
            worker, thread = Worker(loop, vllm, targets), threading.Thread(target=loop.run)
            thread.start()
            stack.callback(thread.join)
            stack.callback(loop.engine.inbox.post, loop.stop)
            stack.callback(loop.engine.inbox.post, partial(loop.hang_up, worker._session))
            return worker

        yield start
    assert not list(tmp_path.glob("vllm/*/*"))


def test_tokens_text_scores_and_counts(start, artifacts, targets, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    worker, expected = start(), greedy(PROMPT, 40)
    words = Vocabulary(PackedFile.open(artifacts.path(targets["bare"].tokenizer)))
    text = "".join(map(Detokenizer(words, [], True).push, expected))
    outputs = worker.until(worker.send(max_tokens=40, top_logprobs=1, score_prompt=True))
    assert "".join(output.text for output in outputs).startswith(text) and outputs[0].start.cold
    assert [(o.score.logprob, o.score.top) for o in outputs] == [
        (-t, [(0, -0.5)]) for t in expected
    ]
    assert [score.logprob for score in outputs[0].prompt_scores] == [-t for t in PROMPT[1:]]
    finish = outputs[-1].finish
    assert (finish.reason, finish.input_tokens, finish.output_tokens) == ("length", 40, 40)

    def events():
        return worker.loop.engine.inbox.ask(
            partial(worker.loop.engine.timeline.read, "", 1000)
        ).events

    wait_until(lambda: sum(event.work[0].output_tokens for event in events()) == 40)
    assert sum(event.work[0].input_tokens for event in events()) == 40
    assert [event.kind for event in events() if event.kind != "pass"] == ["cold_start"]

    (scored,) = worker.until(worker.send(max_tokens=0, top_logprobs=0, score_prompt=True))
    assert (scored.token, len(scored.prompt_scores), scored.finish.output_tokens) == (None, 39, 0)
    assert not scored.start.cold
    finish = worker.finish(worker.send(end_tokens=[expected[4]]))
    assert (finish.reason, finish.output_tokens, finish.cached_tokens) == ("stop", 5, 32)
    stop = text[12:16]
    outputs = worker.until(worker.send(max_tokens=40, stop=[stop]))
    assert "".join(output.text for output in outputs) == text[: text.index(stop)]
    assert (outputs[-1].finish.output_tokens, outputs[-1].finish.cached_tokens) == (
        len(outputs),
        32,
    )
    resumed = worker.send(generated=expected[:3])
    assert worker.tokens(resumed) == expected[3:8] and worker.finish(resumed).output_tokens == 5

    (began,) = worker.vllm.notes("start")
    assert began["environment"]["VLLM_NO_USAGE_STATS"] == "1"
    assert "AWS_SECRET_ACCESS_KEY" not in began["environment"]


def test_what_cannot_be_served_is_refused_by_name(start):
    worker = start()
    assert (
        worker.finish(worker.send(max_tokens=MAX_TOKENS)).failure.code == "context_length_exceeded"
    )
    open_ended = worker.send(max_tokens=MAX_TOKENS, open_ended=True)
    assert len(worker.tokens(open_ended)) == MAX_TOKENS - len(PROMPT)
    assert "unlucky" in worker.finish(worker.send(sampling=Sampling(top_k=13))).failure.message
    assert "Lark" in worker.finish(worker.send(grammar="{}", end_tokens=[2])).failure.message
    assert "resident bytes" in worker.finish(worker.send("lora", cap=1)).failure.message


def test_caches_and_adapters_belong_to_one_tenant(start, targets):
    worker = start()
    calls = [("bare", "a"), ("bare", "b"), ("lora", "a"), ("lora", "b"), ("lora", "a")]
    assert [worker.finish(worker.send(*call)).cached_tokens for call in calls] == [0, 0, 0, 0, 32]
    names = {note["lora_name"] for note in worker.vllm.notes("load_lora_adapter")}
    assert len(names) == 2 and all(name.startswith(targets["lora"].variant) for name in names)
    assert len(worker.vllm.notes("start")) == 1


def test_it_scales_to_zero_and_keeps_to_a_tenants_cap(start, artifacts, targets):
    worker, cap = start(), artifacts.path(targets["lora"].variant).stat().st_size + 100
    for target in ("lora", "other"):
        assert worker.finish(worker.send(target, cap=cap)).reason == "length"
    (instance,) = worker.status().instances
    assert (instance.target, instance.state) == ("other", "warm")
    wait_until(lambda: worker.vllm.notes("unload_lora_adapter"))
    server = psutil.Process(instance.pid)
    worker.finish(worker.send("other", keep_alive_s=0))
    wait_until(lambda: is_gone(server) and not list(Path().glob("vllm/*/*")))
    assert worker.until(worker.send())[0].start.cold


@pytest.mark.parametrize("cause", ["dora", "rank", "refusal"])
def test_what_is_no_adapter_to_vllm_is_merged(start, cause):
    worker = start("--max-lora-rank=1" if cause == "rank" else "")
    worker.vllm.switch("no-adapters", cause == "refusal")
    assert worker.finish(worker.send("dora" if cause == "dora" else "lora")).reason == "length"
    assert "--enable-lora" not in worker.vllm.notes("start")[-1]["flags"]
    assert [note["model"] for note in worker.vllm.notes("completions")] == ["model"]


def test_a_failed_start_tells_every_waiter_and_can_be_retried(start, caplog):
    worker = start()
    worker.vllm.switch("no-start")
    for id in [worker.send(), worker.send("lora")]:
        assert worker.finish(id).failure.code == "load_failed"
    assert "Out of luck" in caplog.text
    worker.vllm.switch("no-start", False)
    assert worker.finish(worker.send()).reason == "length"


def test_priority_displaces_flex_which_then_goes_on(start):
    worker = start("--max-num-seqs 1")
    flex = worker.held(tier="flex")
    strict = worker.send(tier="flex", slo=Slo(ttft_ms=1, strict=True))
    assert "strict" in worker.finish(strict).failure.message
    assert worker.finish(worker.send(tier="priority", max_tokens=2)).reason == "length"
    worker.vllm.switch("hold", False)
    assert worker.tokens(flex) == greedy(PROMPT, 8)
    finish = worker.finish(flex)
    assert (finish.input_tokens, finish.cached_tokens, finish.output_tokens) == (40, 0, 8)
    assert [note["priority"] for note in worker.vllm.notes("completions")] == [2, 0, 2]


@pytest.mark.parametrize(
    ("tier", "target"), [("default", "bare"), ("flex", "bare"), ("default", "dora")]
)
def test_a_lower_tier_is_served_under_endless_priority_work(start, monkeypatch, tier, target):
    """The priority answer never ends while it is held, and `dora` needs its server's place."""
    monkeypatch.setattr(slots, "STARVED_S", 0.05)
    monkeypatch.setattr(slots, "TURN_S", 0.05)
    worker = start("--max-num-seqs 1", memory=str(setup.PROCESS_BYTES))
    endless = worker.held(tier="priority", max_tokens=100)
    assert worker.tokens(worker.send(target, "b", tier=tier, max_tokens=2)) == greedy(PROMPT, 2)
    worker.vllm.switch("hold", False)
    assert worker.tokens(endless) == greedy(PROMPT, 100)


def end_the_turn(worker):
    """Of the server that is awake. The next one has a whole turn, however slow it is."""
    for host in worker.loop.engine._hosts.values():
        host.since_s -= hosts.TURN_S


def test_a_call_for_another_server_is_served_before_its_wait_ends(start, monkeypatch):
    """Its tier is owed nothing, since another call of that tier runs beside the `priority` one."""
    monkeypatch.setattr(hosts, "STARVING_SHARE", 0.5 / limits.MAX_WAIT_S)
    worker = start(memory=str(setup.PROCESS_BYTES))
    endless = [worker.held(tier=tier, max_tokens=100) for tier in ("priority", "default")]
    end_the_turn(worker)
    assert worker.tokens(worker.send("dora", "b", max_tokens=2)) == greedy(PROMPT, 2)
    worker.vllm.switch("hold", False)
    assert [worker.tokens(id) for id in endless] == [greedy(PROMPT, 100)] * 2
    assert len(worker.vllm.notes("start")) == 3


def test_restrictions_are_passed_on_within_what_vllm_survives(start):
    def sent(generated=(), **fields):
        restrictions = Restrictions(vocab_size=2000, **fields)
        ends = {"end_tokens": [2], "stop_tokens": [1]}
        id = worker.send(restrictions=restrictions, generated=list(generated), **ends)
        failure = worker.finish(id).failure
        return failure.message if failure else worker.vllm.notes("completions")[-1]

    worker = start()
    body = sent(allowed=b"\x06\x01", min_tokens=5, generated=[8, 8])
    assert (body["allowed_token_ids"], body["min_tokens"]) == ([1, 2, 8], 3)
    assert body["stop_token_ids"] == [2, 1]
    assert "min_tokens" not in sent(min_tokens=2, generated=[8, 8])
    body = sent(bad_words=[" the"], bad_tokens={(): [261], (86, 74): [71]})
    assert (body["bad_words"], body["logit_bias"]) == (["the"], {"261": -100})
    assert "1,024 allowed_token_ids" in sent(allowed=b"\xff" * 129)
    assert "64 bad_words" in sent(bad_words=list(map(str, range(65))))


def test_a_strict_call_that_is_late_never_starts(start, monkeypatch):
    worker = start()
    worker.finish(worker.send())
    monkeypatch.setattr(engine, "REVIEW_EVERY_S", 60)
    wait_until(lambda: worker.loop.engine._review_s > time.monotonic() + 1)
    strict = worker.send(slo=Slo(ttft_ms=0.001, strict=True))
    assert "strict" in worker.finish(strict).failure.message
    assert len(worker.vllm.notes("completions")) == 1


def test_a_missing_file_fails_its_calls_alone(start, targets, monkeypatch):
    monkeypatch.setitem(targets, "lost", replace(targets["lora"], id="lost", variant="0" * 64))
    worker = start()
    assert "cannot be read" in worker.finish(worker.send("lost")).failure.message
    assert worker.tokens(worker.send()) == greedy(PROMPT, 8)


def test_a_prompt_that_vllm_never_read_is_not_billed_as_cached(start):
    worker = start()
    assert worker.finish(worker.send(sampling=Sampling(top_k=13))).failure
    cut_short = worker.send(stop_tokens=greedy(PROMPT, 1))
    assert worker.finish(cut_short).cached_tokens == 0


def test_it_declines_what_is_cold_or_would_be_drawn_again_and_nothing_warm(start, monkeypatch):
    monkeypatch.setattr(memory, "LOAD_BYTES_PER_S", 1)
    worker = start()
    assert worker.declines("lora")
    worker.finish(worker.send("lora"))
    assert not worker.declines("lora")
    assert not worker.declines("lora", generated=[1, 1])
    assert worker.declines("lora", generated=[1, 1], sampling=Sampling(presence_penalty=1))


def test_functions_share_their_tokenizers_table(start):
    worker = start()
    for target in ("bare", "lora"):
        worker.finish(worker.send(target))
    assert len({one.words[0] for one in worker.loop.engine._adapters.values()}) == 1


def test_a_cancel_reaches_vllm_and_counts_the_work_done(start):
    worker = start("--max-num-seqs 1")
    running, waiting = worker.held(), worker.send()
    for id, counts in ((waiting, (0, 0)), (running, (len(PROMPT), HELD_AFTER))):
        worker.cancel(id)
        finish = worker.finish(id)
        assert (finish.reason, finish.input_tokens, finish.output_tokens) == ("cancelled", *counts)
    wait_until(lambda: worker.vllm.notes("abort"))


def test_answers_outlive_a_crash_but_not_two(start):
    worker, penalised = start(), Sampling(seed=5, frequency_penalty=1)
    undisturbed = worker.tokens(worker.send(sampling=penalised))
    plain, replayed = worker.held(), worker.held(sampling=penalised)
    os.kill(worker.status().instances[0].pid, signal.SIGKILL)
    worker.vllm.switch("hold", False)
    assert worker.tokens(plain) == greedy(PROMPT, 8) and worker.tokens(replayed) == undisturbed
    assert worker.finish(plain).output_tokens == worker.finish(replayed).output_tokens == 8
    from_elsewhere = worker.send(sampling=penalised, generated=[1, 1])
    assert "cannot resume" in worker.finish(from_elsewhere).failure.message

    doomed = worker.held(max_tokens=20)
    for crash in (1, 2):
        worker.until(doomed, crash * HELD_AFTER)
        os.kill(worker.status().instances[0].pid, signal.SIGKILL)
    assert "kept stopping" in worker.finish(doomed).failure.message


@pytest.mark.parametrize("gpus", ["", "0,1"])
def test_servers_take_turns(start, monkeypatch, gpus):
    """The stand-in needs no GPU, so this shows only what vLLM is asked to do on them."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    monkeypatch.setattr("sublet.system.driver_gpus", lambda: [("", 24 << 30)] * 2 * bool(gpus))
    worker = start(memory="64GiB" if gpus else str(setup.PROCESS_BYTES))
    busy = worker.held(max_tokens=20)
    end_the_turn(worker)
    assert worker.finish(worker.send("dora", "b", max_tokens=2)).reason == "length"
    worker.vllm.switch("hold", False)
    assert worker.tokens(busy) == greedy(PROMPT, 20)
    starts, sleeps, wakes = map(worker.vllm.notes, ("start", "sleep", "wake_up"))
    assert (len(starts), len(sleeps), len(wakes)) == ((2, 2, 1) if gpus else (3, 0, 0))
    assert ("--tensor-parallel-size 2" in " ".join(starts[0]["flags"])) == bool(gpus)


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("no-such-vllm", "", "pip install vllm"),
        ("sh", "--trust-remote-code", "may not have --trust-remote-code"),
        ("sh", "--max-num-seqs many", "max-num-seqs"),
        ("sh", "'", "SUBLET_VLLM_FLAGS"),
    ],
)
def test_a_bad_setup_stops_the_start(tmp_path, artifacts, command, flags, message):
    with pytest.raises(SubletError, match=message):
        engine.VllmEngine(
            artifacts, Settings(data=str(tmp_path), vllm_command=command, vllm_flags=flags)
        )
