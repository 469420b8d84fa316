"""A call's hold on the real ledger, at moments that only a scripted worker can arrange."""

import asyncio

import msgspec
import pytest

from sublet import limits
from sublet.api.common.failures import error_response
from sublet.api.openai.completions import CompletionBody, CompletionReply
from sublet.api.openai.transport import CallResponse
from sublet.billing import accounts
from sublet.billing.holds import Hold
from sublet.billing.money import Prices
from sublet.errors import InvalidInput, Overloaded, SubletError, Unavailable
from sublet.functions.routing import Model
from sublet.platform import data_folder
from sublet.platform.calls.call import Call
from sublet.platform.calls.requests import Request, answer_limits, slo_of
from sublet.platform.services import Services
from sublet.platform.tenants import tenants
from sublet.platform.tenants.keys import Caller
from sublet.protocol.messages import Failure, Finish, Output, Start, Target
from sublet.protocol.slo import Slo, Workflow
from sublet.settings import Settings
from sublet.text.config import TextConfig
from tests.support.generation import scripted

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
        services.resolve, services.nodes.dispatcher.generate = self._resolve, self.generate
        request = Request(id="req", model="m", prompts=[[1] * 8], max_tokens=5, **fields)
        self.call = Call(services, Caller(tenant, "key"), request)
        self.sent, self.cancels = asyncio.Event(), asyncio.Queue()

    async def _resolve(self, *_):
        return MODEL

    def generate(self, requests):
        self.requests = requests
        self._ids = [request.id for request in requests]
        self._generation = scripted(self._ids, self.cancels)
        self.sent.set()
        return self._generation

    def say(self, choice=0, **fields):
        self._generation.deliver(Output(id=self._ids[choice], **fields))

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


def test_one_refused_choice_cancels_the_others_and_is_free(run):
    async def script(rig):
        task = await rig.begin()
        rig.say(0, start=START, token=1)
        full = Overloaded("Full.", retry_after_s=2.2)
        rig.say(1, finish=Finish("error", failure=Failure.of(full)))
        with pytest.raises(Overloaded) as caught:
            await task
        assert error_response(caught.value).headers["retry-after"] == "3"
        assert len(rig.cancels.get_nowait()) == 1 and await rig.spent() == 0

    run(script, n=2)


def failed(error):
    return Finish("error", failure=Failure.of(error))


@pytest.mark.parametrize(
    ("last", "spent"), [(failed(Overloaded("Late.")), 802), (failed(Unavailable("Lost.")), 0)]
)
def test_a_refusal_in_mid_stream_is_charged_unless_the_server_fails_too(run, last, spent):
    async def script(rig):
        task = await rig.stream()
        rig.say(1, finish=failed(Overloaded("Late.")))
        assert len(await rig.cancels.get()) == 2
        rig.say(2, finish=last)
        await asyncio.sleep(0.01)
        rig.say(0, token=1, finish=Finish("cancelled", 8, 0, 2))
        await task
        assert b"rate_limit_exceeded" in rig.received.get_nowait()["body"]
        assert await rig.spent() == spent

    run(script, n=3)


def test_a_refusal_of_the_last_choice_is_charged_for_the_others(run):
    async def script(rig):
        task = await rig.stream()
        rig.say(1, finish=failed(Overloaded("Late.")))
        rig.say(0, token=1, finish=Finish("stop", 8, 0, 2))
        await task
        assert await rig.spent() == 802

    run(script, n=2)


@pytest.mark.parametrize(
    ("journals", "streams", "spent"), [(True, False, 802), (False, True, 802), (False, False, 0)]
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
            rig.say(start=START, token=1, finish=Finish("stop", 8, 0, 2))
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

        rig.services.nodes.dispatcher.generate = refuse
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
