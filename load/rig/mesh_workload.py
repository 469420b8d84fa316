"""The workloads of `load.mesh`: many rarely used models, called in bursts.

They follow LLM-Mesh's evaluation (arXiv 2507.00507), whose arrivals are from the Azure Functions
trace of 2019 and whose lengths are from the Azure conversation trace. Both are generated here.
"""

import random
from typing import NamedTuple

from sublet.simulation import workload

# The busiest tenth of 128 models then gets about half of the calls.
POPULARITY_EXPONENT = 0.9
PAPER_EXPONENT = 1.25  # and with this one 73%, as in the paper's published traces
MEAN_BURST_CALLS, MEAN_GAP_IN_BURST_S = 3, 2.0
CALLS_PER_MODEL_PER_MINUTE = 2.4

# The paper's measurements in ms at 1,024 tokens: a prefill, and decodes of 1, 8 and 32 requests.
LATENCIES_MS = {
    ("3B", "cuda"): (45, 12, 13, 20),
    ("3B", "cpu"): (339, 39, 48, 74),
    ("7B", "cuda"): (89, 14, 18, 30),
    ("7B", "cpu"): (567, 71, 94, 196),
    ("13B", "cuda"): (157, 22, 26, 44),
    ("13B", "cpu"): (1087, 130, 165, 277),
}
WEIGHT_BYTES = {"3B": 6.1e9, "7B": 12.6e9, "13B": 24.3e9}
TOKEN_BYTES = {"3B": 112e3, "7B": 512e3, "13B": 800e3}
LOAD_BYTES_PER_S = 12.6e9  # from host memory: a 7B model takes a second
MEMORY_BYTES = {"cuda": 78e9, "cpu": 256e9}


class Arrival(NamedTuple):
    at_s: float
    model: int
    prompt_tokens: int
    output_tokens: int


def size_of(model: int) -> str:
    """The three sizes are equally common, at every rank of popularity."""
    return list(WEIGHT_BYTES)[model % len(WEIGHT_BYTES)]


def arrivals(
    models: int,
    seconds: float,
    calls_per_s: float,
    seed: int,
    gap_in_burst_s: float = MEAN_GAP_IN_BURST_S,
    length_scale: float = 1.0,
    exponent: float = POPULARITY_EXPONENT,
) -> list[Arrival]:
    draw = random.Random(f"mesh/{seed}")
    popularity = [rank**-exponent for rank in range(1, models + 1)]
    calls, start_s = [], 0.0
    while (start_s := start_s + draw.expovariate(calls_per_s / MEAN_BURST_CALLS)) < seconds:
        [model] = draw.choices(range(models), popularity)
        calls.append((at_s := start_s, model))
        while draw.random() > 1 / MEAN_BURST_CALLS:
            calls.append((at_s := at_s + draw.expovariate(1 / gap_in_burst_s), model))
    rows = workload.conversations(len(calls), seed)
    return [
        Arrival(at_s, model, *(max(1, round(tokens * length_scale)) for tokens in row[1:]))
        for (at_s, model), row in zip(sorted(calls), rows, strict=True)
        if at_s < seconds
    ]


def published(models: int, seconds: float, seed: int, exponent: float) -> list[Arrival]:
    """For 4 AMX nodes and 4 A100s."""
    calls_per_s = models * CALLS_PER_MODEL_PER_MINUTE / 60
    return arrivals(models, seconds, calls_per_s, seed, exponent=exponent)


def three_backbones(seconds: float, seed: int) -> list[Arrival]:
    """For two cores: an eighth of the lengths, and about half of what the device can do."""
    return arrivals(3, seconds, 1.2, seed, gap_in_burst_s=0.5, length_scale=0.125)


def long_answers(seconds: float, seed: int) -> list[Arrival]:
    """The same with whole answers, at half the rate."""
    calls = arrivals(3, seconds, 0.6, seed, gap_in_burst_s=0.5)
    return [call._replace(prompt_tokens=max(1, call.prompt_tokens // 8)) for call in calls]
