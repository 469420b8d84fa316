"""A classifier's rows in one pass with a chat's, and a mean that is taken over several passes."""

from types import SimpleNamespace

import numpy as np
import pytest

from sublet.allocator.request import Prompt
from sublet.allocator.residency.instances import Instance
from sublet.allocator.residency.memory import Item
from sublet.deltas.lora import pack_adapter
from sublet.engine.embedding import DecoderState
from sublet.engine.request_state import Arrival, Session
from sublet.engine.step import Averaging, Slice, finish
from sublet.loader.heads import Head, Layer
from sublet.loader.models import pack_model
from sublet.protocol.requests import Embed, Offer, Target, Tenant, pack_tokens
from testbed import classifiers, models

TOKENS = [*range(40, 52)]


@pytest.fixture(scope="module")
def case(tmp_path_factory, artifacts):
    import torch

    root = tmp_path_factory.mktemp("heads")
    backbone = models.tiny_model(root / "model", num_hidden_layers=1, num_attention_heads=2)
    peft = classifiers.tiny_decoder(root / "adapter", backbone, lora={}, num_labels=3)
    weight = peft.score.weight.detach().numpy()
    with torch.no_grad():
        states = peft.base_model.model.model(torch.tensor([TOKENS])).last_hidden_state[0].numpy()
    model = pack_model(backbone, "exact", artifacts, lambda _: None)[0].digest
    variant = pack_adapter(root / "adapter", model, artifacts, Head((Layer(weight),)))[0].digest
    logprobs = models.reference_logprobs(backbone, TOKENS)
    return SimpleNamespace(
        model=model, variant=variant, logits=states @ weight.T, logprobs=logprobs
    )


def test_a_classifier_shares_its_pass_with_a_chat(backend, case):
    engine = backend.engine(case.model, [case.variant])
    chat = Slice(TOKENS[:-1], 0, [0], scored=TOKENS[1:])
    text = Slice(TOKENS, 0, [1], case.variant, averaging=Averaging(1, b"", 1))
    wanted = case.logprobs[np.arange(len(TOKENS) - 1), TOKENS[1:]]
    # The same sizes without it come first, as a back end may replay what it has run before.
    finish(engine.run([Slice(TOKENS, 0, [1], case.variant, scored=TOKENS[1:2]), chat]))
    classified, scored = finish(engine.run([text, chat]))
    ours = np.frombuffer(classified.vector, np.float32)
    np.testing.assert_allclose(ours, case.logits[-1], atol=0.01)
    np.testing.assert_allclose([one.logprob for one in scored.prompt_logprobs], wanted, atol=0.02)
    backend.assert_same(np.frombuffer(finish(engine.run([text]))[0].vector, np.float32), ours)


def test_a_mean_counts_each_state_once_though_its_text_is_preempted(backend, case):
    engine, runner = backend.engine(case.model, [case.variant]), Item("model", "m", 1)
    runner.latency = SimpleNamespace()
    target = Target(id="t", model="m", tokenizer="", keep_alive_s=1)
    sent = {"prompt": pack_tokens(TOKENS), "lengths": [len(TOKENS)], "pooled_from": [3]}
    arrival = Arrival(
        Session(), Embed(tenant=Tenant(id="a"), target=target, **sent), Prompt(TOKENS), Offer("0")
    )
    state = DecoderState(arrival, Instance("a", "t", (runner,), runner, 1), False, 0.0)
    request = state.request
    request.blocks = [0]
    for start, rows in ((0, 2), (2, 5), (0, 9), (9, 3)):
        assert state.event(0.0) is None
        request.computed = start
        [output] = finish(engine.run([state.work(rows, case.variant, [])]))
        request.advance(rows, state.accept(output))
    ours = np.frombuffer(state.event(0.0).vectors, np.float32)
    np.testing.assert_allclose(ours, case.logits[3:].mean(0), atol=0.01)
