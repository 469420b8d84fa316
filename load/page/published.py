"""The figures of the six systems whose mechanisms Sublet has, and the rows that answer to them.

Each is a factor by which the system is better than its baseline, so 86% lower is 1 / 0.14.
"""

from typing import NamedTuple


class Claim(NamedTuple):
    what: str
    quoted: str  # as the paper gives it
    factors: tuple[float, ...]  # one, or the ends of a range
    part: str
    key: str
    ours: str  # what our row is measured against


class System(NamedTuple):
    name: str
    arxiv: str
    setting: str
    claims: tuple[Claim, ...]


SYSTEMS = (
    System(
        "ServerlessLoRA",
        "2505.14468",
        "Llama 2 7B and 13B on L40S GPUs, against ServerlessLLM and InstaInfer (the setting is "
        "not checked against the paper's text)",
        (
            Claim(
                "TTFT",
                "up to 86% lower",
                (1 / 0.14,),
                "cold-starts-trace",
                "ttft",
                "the mean, against a transformers process for each function",
            ),
            Claim(
                "cost",
                "up to 89% lower",
                (1 / 0.11,),
                "cold-starts-trace",
                "memory",
                "memory-seconds, against the same",
            ),
        ),
    ),
    System(
        "DeltaZip",
        "2312.05215",
        "32 fine-tunes on 4 A800 GPUs, against vLLM swapping whole models; the size is Vicuna-7B's",
        (
            Claim(
                "size",
                "up to 10 times smaller",
                (10,),
                "deltas-presets-smallest",
                "ratio",
                "`smallest`, against the bfloat16 checkpoint",
            ),
            Claim(
                "throughput",
                "2 to 12 times",
                (2, 12),
                "deltas-many",
                "llama.cpp",
                "against llama.cpp swapping whole models",
            ),
        ),
    ),
    System(
        "LLM-Mesh",
        "2507.00507",
        "128 models of 3B to 13B on 4 A100s and four 32-core Xeons with AMX, against "
        "ServerlessLLM, with cold starts forgiven",
        (
            Claim(
                "inside SLO",
                "47 to 62% more, when both have the CPUs",
                (1.47, 1.62),
                "mesh-simulated",
                "cpu+cuda/forgiven",
                "simulated, against one model to a device",
            ),
            Claim(
                "inside SLO, with CPUs added",
                "86 to 154% more",
                (1.86, 2.54),
                "mesh-simulated",
                "cuda/forgiven",
                "simulated, against the same on the GPUs alone",
            ),
        ),
    ),
    System(
        "QLLM",
        "2503.09304",
        "Mixtral 8x7B at 4 bits on one A100, against Hugging Face TGI, which has no priorities",
        (
            Claim(
                "urgent calls' TTFT",
                "65 times lower",
                (65,),
                "priority-experts",
                "ttft",
                "on Granite's 1B mixture, against first come, first served",
            ),
        ),
    ),
    System(
        "FastSwitch",
        "2411.18424",
        "An 8B model on an A10 and a 32B one on an A100 (not checked against the paper's text), "
        "against vLLM",
        (
            Claim(
                "tail TTFT",
                "1.4 to 5.8 times lower",
                (1.4, 5.8),
                "swapping-blocks",
                "blocks",
                "p99, against synchronous copies of single blocks",
            ),
        ),
    ),
    System(
        "JITServe",
        "2504.20068",
        "Models of 8B to 70B on 16 A100s, against vLLM, Sarathi-Serve, Autellix and a learned "
        "shortest first",
        (
            Claim(
                "goodput",
                "1.4 to 6.3 times",
                (1.4, 6.3),
                "goodput-server",
                "fcfs",
                "against first come, first served",
            ),
            Claim(
                "goodput over shortest first",
                "1.3 to 1.7 times",
                (1.3, 1.7),
                "goodput-server",
                "rival",
                "against the better of EDF and shortest first",
            ),
        ),
    ),
)
