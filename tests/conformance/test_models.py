"""Whole passes against transformers and PEFT in float32, and what may happen between them."""

import functools
from typing import NamedTuple

import numpy as np
import pytest
from msgspec.structs import replace

from sublet.allocator.cache.swap import Run
from sublet.deltas.lora import pack_adapter
from sublet.engine.sampler import SamplingMetadata
from sublet.engine.step import Slice, finish
from sublet.loader.models import pack_model
from sublet.protocol.sampling import Sampling
from sublet.worker.copier import SwapFile
from testbed import models

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

TOKENS = np.random.default_rng(0).integers(3, models.VOCAB_SIZE, 20).tolist()
GROWN = models.VOCAB_SIZE + 20
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1}
DELTA_HEADS = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
SHORT_CONTEXT = {"original_max_position_embeddings": 9}
MODELS = {
    "biases": {"family": "llama", "dtype": "float32", "attention_bias": True, "mlp_bias": True},
    "window": {"family": "mistral", "dtype": "float16", "tied": True},
    "head norms": {"family": "qwen3"},
    "gemma": {"family": "gemma3_text", "tied": True},
    # Its state takes three blocks, and the two layers share the second.
    "convolutions": {"family": "lfm2", "conv_bias": True, "conv_L_cache": 4, "head_dim": 10},
    "fused, partial LongRoPE": {"family": "phi3", "hidden_size": 36},
    "growing queries": {"family": "ministral3"},
    "no RoPE": {"family": "smollm3"},
    "no input norms, YaRN": {"family": "olmo3"},
    # Its state takes three blocks too.
    "delta rule": {"family": "qwen3_5_text", "attention_bias": True, "head_dim": 24} | DELTA_HEADS,
    "shared expert": {"family": "qwen3_5_moe_text", "num_experts": 3} | DELTA_HEADS,
    "shared KV": {"family": "gemma4_text", "tied": True, "attention_bias": True},
    "sinks": {"family": "gpt_oss"},
    "experts": {"family": "granitemoe", "num_local_experts": 3, "num_experts_per_tok": 2},
}
OWN_MODELS = {"past its short context": {"family": "phi3", "hidden_size": 36} | SHORT_CONTEXT}
ADAPTERS = {
    "rank 5": {"r": 5},
    "dora": {"r": 16, "use_dora": True, "bias": "all", "modules_to_save": ["norm"]},
    "added tokens": {"vocab_size": GROWN, "target_modules": ["embed_tokens", "lm_head"]},
}
OWN_ADAPTERS = {
    "norms": {
        "target_modules": r".*(_proj|embed_tokens)",
        "modules_to_save": ["k_norm", "post_feedforward_layernorm"],
    },
    "whole mixer": {"modules_to_save": ["0.linear_attn"]},
    "own sinks": {"target_modules": ["o_proj"], "modules_to_save": ["1.self_attn"]},
    "filters": {"bias": "all", "modules_to_save": ["0.conv.conv"]},
}


class Case(NamedTuple):
    digest: str
    tokens: list[int]
    expected: np.ndarray


class Library:
    """Packed models and adapters with their right answers, made once for all back ends."""

    def __init__(self, root, artifacts):
        self.root, self.artifacts = root, artifacts
        self.model, self.adapter = functools.cache(self._model), functools.cache(self._adapter)

    def _model(self, name, precision="exact", kv_bits=16):
        folder = models.tiny_model(self.root / name, **SMALL | (MODELS | OWN_MODELS)[name])
        stored, _ = pack_model(folder, precision, self.artifacts, lambda _: None, kv_bits)
        return Case(stored.digest, TOKENS, models.reference_logprobs(folder, TOKENS))

    def _adapter(self, kind, name="biases"):
        options = (ADAPTERS | OWN_ADAPTERS)[kind]
        backbone, size = self.model(name).digest, options.get("vocab_size")
        folder = models.tiny_adapter(self.root / name / kind, self.root / name, **options)
        tokens = [*TOKENS[:5], (size or models.VOCAB_SIZE) - 1, 7]
        expected = models.reference_logprobs(self.root / name, tokens, folder, vocab_size=size)
        return Case(pack_adapter(folder, backbone, self.artifacts)[0].digest, tokens, expected)


@pytest.fixture(scope="session")
def library(tmp_path_factory, artifacts):
    return Library(tmp_path_factory.mktemp("library"), artifacts)


def piece(tokens, blocks, start=0, variant=None):
    return Slice(tokens, start, blocks, variant, scored=tokens)


def logits(engine, *slices):
    return finish(engine.logits(list(slices)))


def errors(ours, case):
    return np.abs(models.log_softmax(ours) - case.expected)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_transformers(backend, library, name):
    case = library.model(name)
    (ours,) = logits(backend.engine(case.digest), piece(TOKENS, [5, 2, 9, 0, 3, 1]))
    assert errors(ours, case).mean() < 0.003
    assert backend.device.kernels()


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("biases", "bf16"),
        ("experts", "int8"),
        ("gemma", "int8"),
        ("convolutions", "int8"),
        ("shared expert", "int8"),
        ("sinks", "int8"),
    ],
)
def test_a_lower_precision_stays_close(backend, library, name, precision):
    case = library.model(name, precision)
    (ours,) = logits(backend.engine(case.digest), piece(TOKENS, [*range(6)]))
    assert 0.003 < np.median(errors(ours, case)) < 0.1


@pytest.mark.parametrize("name", ["shared KV", "delta rule"])
def test_kv_in_8_bits_stays_close(backend, library, name):
    case = library.model(name, kv_bits=8)
    (ours,) = logits(backend.engine(case.digest), piece(TOKENS, [*range(6)]))
    kl = (np.exp(case.expected) * (case.expected - models.log_softmax(ours))).sum(-1)
    assert kl.mean() < 0.01 and errors(ours, case).mean() > 0.003


def test_a_draft_is_kept_as_far_as_it_is_what_would_be_drawn(backend, library):
    case, greedy = library.model("biases"), SamplingMetadata(Sampling(temperature=0), 0.0, [], [])
    forced = [replace(greedy, sampling=Sampling(logit_bias={token: 100})) for token in TOKENS[3:5]]
    draws = {"draw": forced[0], "draft_draws": [forced[1], greedy, greedy], "top_logprobs": 0}
    [result] = finish(backend.engine(case.digest).run([Slice(TOKENS[:6], 0, [0], **draws)]))
    assert result.tokens == [*TOKENS[3:5], case.expected[4].argmax()]
    scores = [score.logprob for score in result.logprobs]
    np.testing.assert_allclose(scores, case.expected[[2, 3, 4], result.tokens], atol=0.02)


def test_adapters_in_one_batch_match_peft_and_their_answers_alone(backend, library):
    bare, cases = library.model("biases"), [library.adapter(kind) for kind in ADAPTERS]
    engine = backend.engine(bare.digest, [case.digest for case in cases])
    slices = [piece(case.tokens, [2 + at], 0, case.digest) for at, case in enumerate(cases)]
    slices.insert(1, piece(TOKENS, [0, 1]))
    cases.insert(1, bare)

    together = logits(engine, *slices)

    for ours, case in zip(together, cases, strict=True):
        assert errors(ours, case).mean() < 0.005
        assert errors(ours, case).max() < 0.05
    for at in range(1 if backend.is_slow else len(slices)):
        backend.assert_same(logits(engine, slices[at])[0], together[at])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("experts", "rank 5"),
        ("gemma", "norms"),
        ("convolutions", "filters"),
        ("delta rule", "whole mixer"),
        ("sinks", "own sinks"),
        ("shared KV", "rank 5"),
    ],
)
def test_an_adapter_of_another_family_matches_peft_beside_its_backbone(
    backend, library, name, kind
):
    bare, case = library.model(name), library.adapter(kind, name)
    engine = backend.engine(bare.digest, [case.digest])
    tuned, plain = logits(
        engine, piece(case.tokens, [0, 1, 2], 0, case.digest), piece(TOKENS[:4], [3, 4, 5])
    )
    assert errors(tuned, case).mean() < 0.005
    assert np.abs(models.log_softmax(plain) - bare.expected[:4]).mean() < 0.003


@pytest.mark.parametrize("name", ["convolutions", "delta rule"])
def test_a_state_continues_from_any_snapshot_however_often_a_step_runs(
    backend, library, tmp_path, name
):
    case = library.model(name)
    engine = backend.engine(case.digest)

    def step(start, end, firsts):
        states = {at: [first, first + 1, first + 2] for at, first in firsts.items()}
        return Slice(TOKENS[start:end], start, [0, 1], scored=TOKENS[start:end], states=states)

    (whole,) = logits(engine, step(0, 20, {1: 2, 16: 5}))
    space = getattr(engine.cache, "swap", SwapFile(tmp_path))
    space.copy(engine.cache, Run(5, 3, 0), saves=True)
    engine.release([5, 6, 7])
    space.copy(engine.cache, Run(8, 3, 0), saves=False)
    space.discard()
    for _ in range(2):  # with drafts, of which the first is kept
        early, late = logits(engine, step(1, 2, {1: 2}), step(16, 19, {16: 8, 17: 11, 19: 5}))
    (rest,) = logits(engine, step(17, 20, {17: 11}))

    backend.assert_same(np.vstack([early, late, rest]), whole[[1, 16, 17, 18, 17, 18, 19]])
    with pytest.raises(ValueError, match="no state to start from"):
        logits(engine, step(17, 20, {}))


def test_a_long_sequence_turns_by_longropes_long_factors_beside_a_short_one(backend, library):
    case = library.model("past its short context")
    short = models.reference_logprobs(library.root / "past its short context", TOKENS[:9])
    long = Slice(TOKENS, 0, [0, 1], scored=TOKENS, is_long=True)
    ours = logits(backend.engine(case.digest), piece(TOKENS[:9], [2]), long)
    assert np.abs(models.log_softmax(ours[0]) - short).mean() < 0.003
    assert errors(ours[1], case).mean() < 0.003 < 0.03 < np.abs(short - case.expected[:9]).mean()


def test_a_pass_parked_at_every_stop_ends_as_if_undisturbed(backend, library):
    engine = backend.engine(library.model("experts").digest)
    ours, other = piece(TOKENS[:6], [0]), piece(TOKENS[6:12], [1])
    resumed, others = [], engine.logits([other])

    def parked():
        resumed.extend((yield from engine.logits([ours])))

    for _ in parked():
        next(others, None)  # the same layers, with as many rows

    backend.assert_same(resumed[0], logits(engine, ours)[0])


def test_kv_that_was_swapped_out_and_released_continues_in_other_blocks(backend, library, tmp_path):
    case = library.model("window")
    engine = backend.engine(case.digest)
    finish(engine.run([Slice(TOKENS[:18], 0, [3, 4])]))  # no row is wanted

    space = getattr(engine.cache, "swap", SwapFile(tmp_path))
    space.copy(engine.cache, Run(3, 2, 0), saves=True)
    engine.release([3, 4])
    space.copy(engine.cache, Run(8, 2, 0), saves=False)
    space.discard()
    (rest,) = logits(engine, piece(TOKENS[18:], [8, 9], 18))

    assert np.abs(models.log_softmax(rest) - case.expected[18:]).mean() < 0.003
    greedy = SamplingMetadata(Sampling(temperature=0), 0.0, [], [])
    (result,) = finish(engine.run([Slice(TOKENS, 0, [4, 3], draw=greedy, top_logprobs=1)]))
    assert result.tokens == [case.expected[-1].argmax()]
    assert result.logprobs[0].logprob == pytest.approx(case.expected[-1].max(), abs=0.01)
