"""A call's hold on the real ledger, at moments that only a scripted worker can arrange."""

import asyncio

import msgspec
import pytest

from sublet import limits
from sublet.api.common.failures import error_response
from sublet.api.common.shares import Share, Shares
from sublet.api.openai.completions import CompletionBody, CompletionReply
from sublet.api.openai.transport import CallResponse
from sublet.billing import accounts
from sublet.billing.holds import Hold
from sublet.billing.money import Prices
from sublet.errors import InsufficientQuota, InvalidInput, Overloaded, SubletError, Unavailable
from sublet.functions.routing import Model
from sublet.platform import data_folder
from sublet.platform.calls import stream
from sublet.platform.calls.generation import GenerationCall
from sublet.platform.calls.records import CallRecord
from sublet.platform.calls.requests import Request, answer_limits, slo_of
from sublet.platform.services import Services
from sublet.platform.tenants import tenants
from sublet.platform.tenants.keys import Caller
from sublet.protocol import wire
from sublet.protocol.events import Aborted, Failure, Finish, Generated, LoadReport, Start, Token
from sublet.protocol.requests import Abort, Target, decode_input
from sublet.protocol.slo import Slo, Workflow
from sublet.settings import Settings
from sublet.text.config import TextConfig

CREDIT = 10**6
START = Start(False, 0, 0, 0)
MODEL = Model(
    name="m",
    version=None,
    backbone="m",
    target=Target(id="m", model="", tokenizer="", keep_alive_s=1),
    text=TextConfig(tokenizer="", size_bytes=0),
    vocab_size=10,
    context_tokens=100,
    prices=Prices(input_picousd=100, cached_picousd=10, output_picousd=1),
    created_at=0,
)


class Rig:
    """Stands in for the worker, and for the model's row."""

    def __init__(self, services, tenant, fields):
        self.services, self.tenant = services, tenant
        services.resolve, services.fetch = self._resolve, self._resolve
        services.nodes.dispatcher._send = self._take
        services.nodes.dispatcher.receive("w", [LoadReport(device="cpu")])
        request = Request(id="req", model="m", prompts=[[1] * 8], max_tokens=5, **fields)
        self.call = GenerationCall(services, Caller(tenant, "key"), request, CallRecord("req", ""))
        self.sent, self.cancels = asyncio.Event(), asyncio.Queue()
        self.requests, self._ids = [], []

    async def _resolve(self, *_):
        return MODEL

    def _take(self, _, command):
        if isinstance(command, Abort):
            self.cancels.put_nowait(command)
        else:
            self.requests.append(decode_input(command.input))
            self._ids += [offer.id for offer in command.offers]
            self.sent.set()

    def say(self, choice=0, token=None, text="", **fields):
        id = self._ids[choice]
        event = Generated(id, [Token(token, text)], **fields) if token else Aborted(id, **fields)
        self.services.nodes.dispatcher.receive("w", [event])

    async def consume(self):
        async with self.call:
            return [batch async for batch in self.call]

    async def begin(self):
        task = asyncio.create_task(self.consume())
        await self.sent.wait()
        return task

    async def stream(self):
        """Returns once the client has the first choice's first token."""
        self.received = asyncio.Queue()
        reply = CompletionReply(self.call, CompletionBody(model="m", prompt="", stream=True))
        task = asyncio.create_task(CallResponse(reply)({}, asyncio.Event().wait, self.received.put))
        await self.sent.wait()
        self.say(start=START, token=1, text="a")
        while "body" not in await self.received.get():
            pass
        return task

    async def spent(self):
        balance, held = await self.services.database.read(accounts.balance, self.tenant.id)
        assert held == 0
        return CREDIT - balance


@pytest.fixture
def run(tmp_path):
    async def main(script, fields):
        settings = Settings(data=str(tmp_path))
        data_folder.prepare(settings)
        services = Services(settings)
        await services.start()
        tenant = await services.database.write(tenants.create, "t", tenants.Allowance(), CREDIT)
        try:
            await asyncio.wait_for(script(Rig(services, tenant, fields)), 20)
        finally:
            await services.stop()

    return lambda script, **fields: asyncio.run(main(script, fields))


def test_leaving_while_queued_is_free(run):
    async def script(rig):
        task = await rig.begin()
        rig.call.cancel()
        await rig.cancels.get()
        rig.say(finish=Finish("cancelled"))
        with pytest.raises(InvalidInput, match="cancelled"):
            await task
        assert await rig.spent() == 0

    run(script)


def test_leaving_before_the_call_is_sent_is_free(run):
    async def script(rig):
        rig.call.cancel()
        with pytest.raises(InvalidInput, match="cancelled"):
            await rig.consume()
        assert not rig.sent.is_set() and await rig.spent() == 0

    run(script)


def test_a_cancelled_task_still_pays_for_the_prompt_that_was_read(run):
    async def script(rig):
        task = await rig.begin()
        task.cancel()
        await rig.cancels.get()
        rig.say(finish=Finish("cancelled", input_tokens=3))
        with pytest.raises(asyncio.CancelledError):
            await task
        assert await rig.spent() == 300

    run(script)


def test_a_batchs_line_that_is_cancelled_twice_is_still_free(run):
    async def script(rig):
        with rig.services.ledger.deferring("req"):
            task = await rig.begin()
            task.cancel()
            await rig.cancels.get()
            task.cancel()  # as when the batch ends while its lines are being stopped
            await asyncio.wait([task])
        rig.say(finish=Finish("cancelled", input_tokens=3))
        while (await rig.services.database.read(accounts.balance, rig.tenant.id))[1]:
            await asyncio.sleep(0.01)
        assert await rig.spent() == 0

    run(script)


def test_a_client_that_stops_reading_is_dropped_and_charged(run, monkeypatch):
    monkeypatch.setattr(limits, "MAX_READ_PAUSE_S", 0.01)

    async def send(message):
        if "body" in message:
            await asyncio.Event().wait()

    async def script(rig):
        reply = CompletionReply(rig.call, CompletionBody(model="m", prompt="", stream=True))
        task = asyncio.create_task(CallResponse(reply)({}, asyncio.Event().wait, send))
        await rig.sent.wait()
        rig.say(start=START, token=1, text="a")
        await rig.cancels.get()
        rig.say(finish=Finish("cancelled", 8, 0, 1))
        await task
        assert await rig.spent() == 801

    run(script)


def test_answers_that_wait_in_the_gateway_count_in_their_tenants_share(run, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TENANT_BUFFERED_BYTES", 10)

    async def script(rig):
        rig.call.count_outputs(Share(Shares()).grow, are_kept=False)
        task = await rig.stream()
        for _ in range(2):  # what the client has read no longer counts
            rig.say(token=1, text="b" * 8)
            assert b"bbb" in (await rig.received.get())["body"]
        for _ in range(2):
            rig.say(token=1, text="c" * 8)
        await task
        assert b"rate_limit_exceeded" in (await rig.received.get())["body"]
        assert rig.cancels.qsize() and await rig.spent() == 803

    run(script)


def test_one_refused_choice_cancels_the_others_and_is_free(run):
    async def script(rig):
        task = await rig.begin()
        rig.say(0, start=START, token=1)
        full = Overloaded("Full.", retry_after_s=2.2)
        rig.say(1, finish=Finish("error", failure=Failure.of(full)))
        with pytest.raises(Overloaded) as caught:
            await task
        assert error_response(caught.value).headers["retry-after"] == "3"
        assert rig.cancels.qsize() == 1 and await rig.spent() == 0

    run(script, n=2)


def failed(error):
    return Finish("error", failure=Failure.of(error))


@pytest.mark.parametrize(
    ("error", "code"),
    [(Overloaded("Late."), b"rate_limit_exceeded"), (Unavailable("Lost."), b"unavailable")],
)
def test_a_stream_that_fails_pays_for_the_tokens_that_it_was_given_and_no_others(run, error, code):
    async def script(rig):
        task = await rig.stream()
        rig.say(0, token=1, text="b")
        assert b'"b"' in (await rig.received.get())["body"]
        rig.say(0, token=1, text="c")
        rig.say(1, finish=failed(error))
        await task
        last = rig.received.get_nowait()["body"]
        assert code in last and b'"c"' not in last and rig.cancels.qsize() == 2
        assert await rig.spent() == 802

    run(script, n=3)


def test_a_slow_reader_gets_every_token_in_order_from_a_packed_backlog(run, monkeypatch):
    monkeypatch.setattr(stream, "BATCH_EVENTS", 2)

    async def script(rig):
        task = await rig.begin()
        rig.say(start=START, token=1)
        for token in (2, 3, 4):
            rig.say(token=token)
        rig.say(token=5, finish=Finish("length", 8, 0, 5))
        tokens = [[output.token for _, output in batch] for batch in await task]
        assert tokens == [[1, 2], [3, 4], [5]] and await rig.spent() == 805

    run(script)


def test_an_input_too_large_for_a_message_fails_alone_and_is_free(run, monkeypatch):
    monkeypatch.setattr(wire, "MAX_INPUT_BYTES", 32)

    async def script(rig):
        with pytest.raises(InvalidInput, match="Make them smaller"):
            await rig.consume()
        assert not rig.sent.is_set() and await rig.spent() == 0

    run(script)


def test_a_tenant_with_no_credit_is_refused_before_its_prompt_is_read(run):
    async def script(rig):
        services = rig.services
        broke = await services.database.write(tenants.create, "broke", tenants.Allowance(), 0)
        services.prompts = None
        with pytest.raises(InsufficientQuota, match="your balance is 0"):
            call = GenerationCall(services, Caller(broke, "key"), rig.call.request, rig.call.record)
            await call.__aenter__()

    run(script)


@pytest.mark.parametrize(
    ("journals", "streams", "spent"), [(True, False, 802), (False, True, 801), (False, False, 0)]
)
def test_a_charge_that_cannot_be_written_is_journalled_or_owed_only_for_a_begun_stream(
    run, monkeypatch, tmp_path, journals, streams, spent
):
    if not journals:
        (tmp_path / "journal").touch()

    def broken(**_):
        raise Unavailable("The disk is full.")

    async def script(rig):
        task = await (rig.stream() if streams else rig.begin())
        with monkeypatch.context() as patch:
            patch.setattr(rig.services.database, "writing", broken)
            if not streams:
                rig.say(start=START, token=1)
            rig.say(token=1, finish=Finish("stop", 8, 0, 2))
            (error,) = await asyncio.gather(task, return_exceptions=True)
        assert isinstance(error, Unavailable) == (not spent)
        await rig.services.stop()
        assert await rig.spent() == spent

    run(script)


def test_a_stream_cut_by_a_shutdown_is_charged(run):
    async def script(rig):
        task = await rig.stream()
        task.cancel()
        stopping = asyncio.create_task(rig.services.stop())
        await rig.cancels.get()
        await asyncio.wait([stopping], timeout=0.1)
        rig.say(finish=Finish("cancelled", 8, 0, 1))
        await asyncio.wait([stopping, task])
        assert await rig.spent() == 801

    run(script)


def test_a_retry_is_invited_only_when_other_calls_hold_the_credit(run):
    async def script(rig):
        async def refusal(id, amount):
            hold = Hold(id=id, tenant_id=rig.tenant.id, target_id="m", amount_picousd=amount)
            with pytest.raises(SubletError) as caught:
                await rig.services.ledger.hold(hold)
            response = error_response(caught.value)
            assert (response.status_code, caught.value.code) == (429, "insufficient_quota")
            return response.headers.get("retry-after"), response.headers.get("x-should-retry")

        task = await rig.begin()
        assert await refusal("all", CREDIT) == ("1", None)
        assert await refusal("more", CREDIT + 1) == (None, "false")
        rig.say(start=START, token=1, finish=Finish("stop", 8, 0, 1))
        await task

    run(script)


def test_no_worker_leaves_no_hold(run):
    async def script(rig):
        def refuse(_):
            raise Unavailable("No worker.")

        rig.services.nodes.dispatcher.start = refuse
        with pytest.raises(Unavailable):
            await rig.consume()
        assert await rig.spent() == 0

    run(script)


def test_a_prompt_is_cached_only_as_far_as_every_choice_found_it(run):
    async def script(rig):
        task = await rig.begin()
        for choice, cached in enumerate((7, 2)):
            rig.say(choice, start=START, token=1, finish=Finish("stop", 8, cached, 1))
        await task
        assert await rig.spent() == 6 * 100 + 2 * 10 + 2

    run(script, n=2)


def test_the_worker_hears_the_promise_and_one_late_choice_misses_it(run):
    async def script(rig):
        task = await rig.begin()
        promises = {(one.tier, one.slo, one.workflow) for one in rig.requests}
        assert promises == {("flex", Slo(tbt_ms=50), Workflow("run", 900))}
        for choice, met in enumerate((True, False)):
            rig.say(choice, start=START, token=1, finish=Finish("stop", 8, 0, 1, slo_met=met))
        await task
        assert (rig.call.usage.slo_met, await rig.spent()) == (False, 401)

    run(script, n=2, tier="flex", slo={"tbt_ms": 50}, workflow=Workflow("run", 900))


@pytest.mark.parametrize(
    ("default", "asked", "expected"),
    [
        (Slo(ttft_ms=9, tbt_ms=5), {"ttft_ms": 7}, Slo(ttft_ms=7, tbt_ms=5)),
        (Slo(deadline_ms=9, strict=True), {"strict": False}, Slo(deadline_ms=9)),
        (Slo(deadline_ms=9), {"tbt_ms": 5}, Slo(tbt_ms=5)),
    ],
)
def test_a_call_changes_its_functions_slo_field_by_field(default, asked, expected):
    request = Request(id="req", model="m", prompts=[[1]], slo=asked)
    assert slo_of(request, msgspec.structs.replace(MODEL, slo=default)) == expected


def test_an_answer_with_no_limit_of_its_own_ends_at_the_limit_on_scores():
    model = msgspec.structs.replace(MODEL, context_tokens=32_768)
    request = Request(id="req", model="m", prompts=[[1]], top_logprobs=20)
    assert answer_limits(request, model, [[1]]) == [limits.MAX_LOGPROB_ENTRIES // 21]
    assert answer_limits(msgspec.structs.replace(request, top_logprobs=5), model, [[1]]) == [32_767]
