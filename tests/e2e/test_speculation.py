"""Speculation on a real server: it is on, changes no answer, and bills only what is kept."""

import pytest

from testbed.server import Server, wait_until

PROMPT = [*range(10, 40)] * 2
# Among few tokens, an answer often repeats itself, and as often does not.
FEW = {str(token): 30 for token in range(70, 74)}


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_llama):
    """Not the shared one, where other tests' steps may have made a row seem too dear to draft."""
    with Server(tmp_path_factory.mktemp("speculation"), SUBLET_SPECULATION="") as running:
        running.add_backbone("tiny", tiny_llama)
        yield running
    assert "Traceback" not in running.log, running.log


def counted(server, event):
    return server.worker_status()["counters"].get(event, 0)


def test_a_function_drafts_from_its_own_tenant_s_answers_alone(server):
    def accepted(tenant):
        before = counted(server, "accepted_tokens")
        options = {"max_tokens": 60, "seed": 1, "logprobs": 2, "extra_body": {"ignore_eos": True}}
        reply = tenant.openai.completions.create(model="tiny", prompt=[5, 6], **options)
        assert reply.usage.completion_tokens == 60
        return counted(server, "accepted_tokens") - before, reply.choices

    tenant = server.tenant()
    (first, answer), (second, again) = accepted(tenant), accepted(tenant)
    stranger, same = accepted(server.tenant())
    assert answer == again == same
    assert max(first, stranger) < 10 and second > 40
    assert 'event="accepted_tokens"' in server.admin.http.get("/metrics").text


def test_choices_stop_and_are_billed_as_their_streams_show(server):
    tenant, before = server.tenant(), counted(server, "accepted_tokens")
    call = {"model": "tiny", "prompt": PROMPT, "n": 3, "seed": 2, "logit_bias": FEW, "logprobs": 0}
    whole = tenant.openai.completions.create(**call, max_tokens=80)
    stop = whole.choices[0].text[50:56]
    cut = tenant.openai.completions.create(**call, max_tokens=80, stop=stop)
    assert [one.text for one in cut.choices] == [one.text.split(stop)[0] for one in whole.choices]
    assert counted(server, "accepted_tokens") > before
    billed = whole.usage.completion_tokens + cut.usage.completion_tokens
    assert 240 < billed < 480
    wait_until(lambda: tenant.usage()["output_tokens"] == billed)
