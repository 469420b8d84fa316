"""Sampling against the logits processors of transformers."""

import numpy as np
import pytest

from sublet.cpu_backend import _native
from sublet.cpu_backend.ops import NativeOps
from sublet.engine.sampler import Draw, SamplingMetadata, Scoring
from sublet.protocol.sampling import Sampling
from testbed.models import log_softmax

LOGITS = np.random.default_rng(2).standard_normal(1003, np.float32) * 3


def sample(backend, logits, *draws):
    """A draw is a row's number and its metadata. Rows end with a logit of another variant."""
    rows = backend.rows(np.pad(logits, [(0, 0), (0, 1)], constant_values=99))
    return backend.ops.sample(rows, [Draw(row, logits.shape[1], one, True) for row, one in draws])


def expected_shares(sampling, prompt=()):
    import torch
    import transformers as hf

    steps = [
        hf.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)),
        hf.TemperatureLogitsWarper(float(sampling.temperature)),
        hf.TopKLogitsWarper(sampling.top_k or len(LOGITS)),
        hf.TopPLogitsWarper(sampling.top_p),
        hf.MinPLogitsWarper(sampling.min_p),
    ]
    scores = hf.LogitsProcessorList(steps)(
        torch.tensor([prompt], dtype=int), torch.tensor(LOGITS)[None]
    )
    return scores[0].softmax(-1).numpy()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.3},
        {"top_k": 7},
        {"top_p": 0.8, "temperature": 1.7},
        {"top_p": 0.0},
        {"min_p": 0.05},
        {"top_k": 50, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.6},
    ],
)
def test_evenly_spread_noise_draws_each_token_its_share(backend, settings):
    sampling, prompt, count = Sampling(**settings), list(range(0, 1003, 2)), 2000
    draws = [
        SamplingMetadata(sampling, (index + 0.5) / count, prompt, []) for index in range(count)
    ]
    tokens = sample(backend, LOGITS[None], *((0, draw) for draw in draws))
    shares = np.bincount(tokens, minlength=1003) / count
    expected = expected_shares(sampling, prompt)
    assert not shares[expected == 0].any()
    np.testing.assert_allclose(shares, expected, atol=1.1 / count)


@pytest.mark.parametrize("temperature", [0, 1e-30, 1e-300])
def test_no_temperature_takes_the_likeliest(backend, temperature):
    draw = SamplingMetadata(Sampling(temperature=temperature), 0.99, [], [])
    assert sample(backend, LOGITS[None], (0, draw)) == [LOGITS.argmax()]


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_logits_that_are_not_finite_give_no_token(backend, poison):
    draw = SamplingMetadata(Sampling(), 0.5, [], [])
    logits = np.stack([np.append(LOGITS, np.float32(last)) for last in (poison, 0)])
    tokens = sample(backend, logits, (0, draw), (1, draw))
    assert [token is None for token in tokens] == [True, False]


def test_scores_are_the_log_softmax(backend):
    rows, expected = backend.rows(np.append(LOGITS, np.float32(99))[None]), log_softmax(LOGITS)
    (score,) = backend.ops.score(rows, [Scoring(0, 1003, 1002, 5)])
    assert score.logprob == pytest.approx(expected[1002], abs=1e-5)
    assert score.rank == 1 + (-LOGITS).argsort().tolist().index(1002)
    assert score.top == [(t, pytest.approx(expected[t], abs=1e-5)) for t in (-LOGITS).argsort()[:5]]


def test_a_mixed_batch_draws_what_the_portable_path_draws(backend):
    random, vocab_size = np.random.default_rng(0), len(LOGITS)
    settings = [
        {"temperature": 0, "logit_bias": {5: 50}},
        {"frequency_penalty": 1.5, "presence_penalty": 1, "repetition_penalty": 1.3},
        {"top_k": 3, "logit_bias": {7: 9, 8: -100}},
        {"top_p": 0.5},
    ]
    likeliest, draws = (-LOGITS[:600]).argsort()[:3].tolist(), []
    for at in range(80):
        sampling = Sampling(**settings[at % 4])
        history = (likeliest[:1], likeliest * 2) if sampling.penalises else ([], [])
        mask = random.bytes(100) if at % 3 == 0 else None  # which ends before the vocabulary
        metadata = SamplingMetadata(sampling, random.random(), *history, mask)
        draws.append(Draw(at % 2, vocab_size - at % 5 * 100, metadata, True))
    logits, portable = np.stack([LOGITS, LOGITS[::-1]]), NativeOps("portable", 1)
    expected = portable.sample(_native.Rows(logits), draws)
    assert backend.ops.sample(backend.rows(logits), draws) == expected
    assert len(set(expected)) > 10
