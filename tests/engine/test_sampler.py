"""What a draw is made of before a back end sees it."""

import numpy as np

from sublet.engine.sampler import adjusted, sampling_metadata
from sublet.protocol.sampling import Sampling


def test_openai_penalties_count_the_answer_only():
    sampling = Sampling(frequency_penalty=0.5, presence_penalty=0.25, logit_bias={3: 10})
    draw = sampling_metadata(sampling, 0, prompt=[0], answer=[1, 1, 2])
    assert adjusted(np.zeros(4, np.float32), draw).tolist() == [0, -1.25, -0.75, 10]


def test_noise_is_uniform_and_differs_by_seed_choice_and_position():
    cases = [
        (seed, choice, size)
        for seed in range(-10, 10)
        for choice in range(10)
        for size in range(10)
    ]
    noise = [sampling_metadata(Sampling(seed=s), c, [0] * size, []).uniform for s, c, size in cases]
    assert len(set(noise)) == len(cases)
    np.testing.assert_allclose(np.sort(noise), np.linspace(0, 1, len(cases)), atol=0.04)
