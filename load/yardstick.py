"""Sublet against llama.cpp or vLLM, with the same weights and LoRAs of rank 16.

adapters   16 clients, each on its own adapter; and on 135m, all processes' memory after one run
backbone   16 clients on the bare backbone
single     one client on one adapter
bare       one client on the bare backbone

A request has 128 tokens in and 64 out. --model is SmolLM2-135M-Instruct (135m), the same with
4,000 tokens in (long), SmolLM2-360M-Instruct (360m), or seeded weights in the shapes of Llama 3.2
1B (1b), Gemma 3 270M (gemma3), LFM2-350M (lfm2) or Qwen3.5-0.8B (qwen3.5). `exact` is compared with
F16, `int8` with Q8_0, `int4` with Q4_0 and `bf16` with BF16. On 135m, `int4` is also compared with
our own `int8`. 4b has the backbones that `load.real_size` leaves, and llama.cpp gets random codes
in their shapes. The slower cases have fewer runs, and the slowest, such as 16 adapters on 1b, run
only when both --model and --case name them. With --peer vllm, `exact` on 135m is compared with
vLLM's build for CPUs instead.

The limit is what this machine's float32 arithmetic and memory bandwidth, measured before and after
each of our runs, would allow for the matrix products alone: the higher of the two. Narrower
arithmetic can pass it.

llama.cpp must be built on this machine, as a generic build is several times slower. In a checkout
of its source:

    cmake -B build -DGGML_NATIVE=ON -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF
    cmake --build build --parallel --target llama-server llama-quantize

Then pass its build/bin as --llama-cpp.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from load.rig import real_size, report, resources, seeded, servers, vllm
from load.rig.client import OUTPUT_TOKENS, PROMPT_TOKENS, Endpoint, Result
from load.rig.inputs import BYTES_PER_VALUE, LARGER_BACKBONE, Inputs, adapter_name
from load.rig.rows import Row, compare
from sublet.cpu_backend import machine

ADAPTERS = [adapter_name(index) for index in range(16)]
WORKLOADS = {  # each client's model
    "adapters": ADAPTERS,
    "backbone": [servers.BACKBONE_NAME] * 16,
    "single": ADAPTERS[:1],
    "bare": [servers.BACKBONE_NAME],
}
LABELS = {
    "adapters": "16 clients, 16 adapters",
    "backbone": "16 clients, bare backbone",
    "single": "1 client, 1 adapter",
    "bare": "1 client, bare backbone",
}
GGUF_TYPES = {"exact": "F16", "int8": "Q8_0", "int4": "Q4_0", "bf16": "BF16"}
WEIGHT_BYTES = {"exact": 2, "int8": 1, "int4": 0.5, "bf16": 2}
# Of Sublet's figure to llama.cpp's, on 135m. On the others it is 1, never behind, unless they say.
TARGETS = {
    "exact": {"adapters": 3.5, "backbone": 1.6, "ttft": 0.7, "tpot": 0.65},
    "int8": {"adapters": 3, "backbone": 1.6, "ttft": 0.7, "tpot": 0.7},
    "int4": {"adapters": 6, "backbone": 2, "tpot": 0.8},
}
SHARE_TARGET = 0.65  # of the limit: 16 adapters on 135m, at `exact`
MEMORY_TARGET_MB = 800
IDLE_S = 3


class Model(NamedTuple):
    label: str
    inputs: Callable[[Path], Inputs]
    runs: dict[str, int]  # of each case that runs by default
    single_calls: int = 1  # in a run
    prompt_tokens: int = PROMPT_TOKENS
    llama_flags: str = "-np 16 -c 16384"
    targets: dict[str, float] = {}  # noqa: RUF012  (never changed)
    precisions: tuple[str, ...] = ("exact", "int8")  # that run by default
    kept: tuple[str, ...] = ("int4",)  # in the work folder, as making them takes a while


def family(label: str, inputs: type[seeded.Seeded]) -> Model:
    runs, targets = {"adapters": 1, "backbone": 1, "single": 2}, {"adapters": 3.5, "backbone": 1.5}
    return Model(label, lambda work: inputs(work / inputs.__name__), runs, targets=targets)


MODELS = {
    "135m": Model(
        "135M",
        Inputs,
        {"adapters": 3, "backbone": 3, "single": 3},
        single_calls=3,
        precisions=tuple(GGUF_TYPES),
    ),
    "360m": Model(
        "360M",
        lambda work: Inputs(work / "360m", LARGER_BACKBONE),
        {"adapters": 1, "backbone": 2, "single": 3},
    ),
    "1b": Model("1B", lambda work: seeded.Llama1B(work / "1b"), {"backbone": 2, "single": 3}),
    "4b": Model(
        "4B",
        real_size.Qwen4B,
        {"single": 2},
        llama_flags="-np 16 -c 4096",
        targets={"adapters": 3, "ttft": 0.6},
        precisions=("int8", "int4"),
        kept=("int8", "int4"),
    ),
    "long": Model(
        "135M at 4,000 tokens",
        Inputs,
        {"single": 2},
        prompt_tokens=4000,
        llama_flags="-np 1 -c 4096",
    ),
    "gemma3": family("Gemma 3 270M", seeded.Gemma270M),
    "lfm2": family("LFM2 350M", seeded.Lfm350M),
    "qwen3.5": family("Qwen3.5 0.8B", seeded.Qwen800M),
}
OTHER_RUNS = {
    ("135m", "bf16"): {"backbone": 2, "single": 3},
    ("135m", "int4"): {"adapters": 3, "backbone": 2, "single": 3, "bare": 3},
}


class Run(NamedTuple):
    measured: Result
    best: Result


def is_single(case: str) -> bool:
    return len(WORKLOADS[case]) == 1


def limit(inputs: Inputs, case: str, precision: str, prompt_tokens: int) -> Result:
    """Prefill is bound by arithmetic, and a decode step by that or by reading the weights."""
    flops_per_s, bytes_per_s = machine.measure()
    clients = len(WORKLOADS[case])
    adapter = 0 if case in ("backbone", "bare") else inputs.adapter_weights
    body, head = inputs.projection_weights, inputs.head_weights
    prefill_s = clients * prompt_tokens * 2 * (body + adapter) / flops_per_s
    read_bytes = (body + head) * WEIGHT_BYTES[precision] + clients * adapter * BYTES_PER_VALUE
    step_s = max(clients * 2 * (body + head + adapter) / flops_per_s, read_bytes / bytes_per_s)
    tokens_per_s = clients * OUTPUT_TOKENS / (prefill_s + OUTPUT_TOKENS * step_s)
    return Result(tokens_per_s, 1000 * prefill_s, 1000 * step_s, failures=0)


def drive(endpoint: Endpoint, case: str, repeat: object, model: Model = MODELS["135m"]) -> Result:
    names, calls = WORKLOADS[case], model.single_calls if is_single(case) else 1
    endpoint.warm_up(names, f"{case}/{repeat}")
    plans = [[name] * calls for name in names]
    return endpoint.closed_loop(plans, f"{case}/{repeat}", model.prompt_tokens)


def beside_limit(measure_limit: Callable[[], Result], work: Callable, repeat: int) -> Run:
    before, measured, after = measure_limit(), work(repeat), measure_limit()
    return Run(measured, max(before, after, key=lambda best: best.tokens_per_s))


def then_weigh(work: Callable, pid: int, sizes_mb: list[float], repeat: int) -> object:
    """After the first run only, as each further one leaves more prompts in the cache."""
    result = work(repeat)
    if not sizes_mb:
        time.sleep(IDLE_S)
        sizes_mb.append(resources.pss_mb(pid))
    return result


def speed_rows(
    name: str, case: str, precision: str, runs: list[Run], others: list[Result]
) -> Iterator[Row]:
    ours, best = map(report.by_field, zip(*runs, strict=True))
    theirs, label = report.by_field(others), f"{MODELS[name].label}, {precision}: {LABELS[case]}"
    targets, otherwise = MODELS[name].targets, 1
    if name == "135m":
        targets, otherwise = TARGETS.get(precision, {}), None
    if is_single(case):
        for key in ("ttft", "tpot"):
            mine, other, least = (getattr(each, f"{key}_ms") for each in (ours, theirs, best))
            measure, notes = f"{label}, {key.upper()} (ms)", share(least, mine)
            target, key = targets.get(key, otherwise), key if case == "single" else f"{case}-{key}"
            yield compare(measure, mine, other, at_most=target, notes=notes, key=key)
        return
    target = targets.get(case, otherwise)
    mine, other, most = (each.tokens_per_s for each in (ours, theirs, best))
    notes = share(mine, most)
    yield compare(f"{label} (tokens/s)", mine, other, at_least=target, notes=notes, key=case)
    if (name, case, precision) == ("135m", "adapters", "exact"):
        measure = f"{label}, against the machine's limit (tokens/s)"
        yield compare(measure, mine, most, at_least=SHARE_TARGET)


def share(parts: list[float], wholes: list[float]) -> str:
    ratios = (part / whole for part, whole in zip(parts, wholes, strict=True))
    return f"{statistics.median(ratios):.0%} of the limit"


def chosen_runs(options: argparse.Namespace, name: str, precision: str) -> dict[str, int]:
    if precision not in MODELS[name].precisions and not (options.model and options.precision):
        return {}
    runs = OTHER_RUNS.get((name, precision), MODELS[name].runs)
    if options.case:
        runs = {case: runs.get(case, 1) for case in options.case if case in runs or options.model}
    return {case: options.repeats or runs[case] for case in WORKLOADS if case in runs}


def model_rows(options: argparse.Namespace, name: str, precision: str) -> Iterator[Row]:
    if not (runs := chosen_runs(options, name, precision)):
        return
    model, llama_cpp = MODELS[name], servers.require_llama_cpp(options.llama_cpp)
    inputs = model.inputs(options.work)
    count = len(ADAPTERS) if "adapters" in runs else 1
    adapters = [inputs.gguf_adapter(index) for index in range(count)]
    gguf = inputs.gguf_as(llama_cpp, GGUF_TYPES[precision])
    kept = servers.kept_name(precision) if precision in model.kept else None
    with (
        servers.sublet(inputs, precision, kept) as ours,
        servers.llama_server(llama_cpp, gguf, adapters, model.llama_flags) as theirs,
    ):
        for index in range(count):
            ours.deploy(inputs.adapter(index), adapter_name(index))
        for case, repeats in runs.items():
            mine, other = (partial(drive, s.endpoint, case, model=model) for s in (ours, theirs))
            measure_limit = partial(limit, inputs, case, precision, model.prompt_tokens)
            mine, ours_mb, theirs_mb = partial(beside_limit, measure_limit, mine), [], []
            if (name, case) == ("135m", "adapters"):
                mine = partial(then_weigh, mine, ours.server.pid, ours_mb)
                other = partial(then_weigh, other, theirs.pid, theirs_mb)
            yield from speed_rows(name, case, precision, *report.alternate(repeats, mine, other))
            if ours_mb:
                measure = f"{model.label}, {precision}: 16 adapters loaded and idle (MB PSS)"
                yield Row(measure, ours_mb[0], theirs=theirs_mb[0], at_most=MEMORY_TARGET_MB)
        if (name, precision) == ("135m", "int4"):
            yield from int8_rows(inputs, ours, {c: n for c, n in runs.items() if is_single(c)})


def int8_rows(inputs: Inputs, ours: servers.Sublet, runs: dict[str, int]) -> Iterator[Row]:
    with servers.sublet(inputs, "int8") as wider:
        wider.deploy(inputs.adapter(0), ADAPTERS[0])
        for case, repeats in runs.items():
            sides = (
                lambda n, s=s, c=case: drive(s.endpoint, c, f"int8/{n}") for s in (ours, wider)
            )
            mine, other = map(report.by_field, report.alternate(repeats, *sides))
            measure = f"135M, int4 against our int8: {LABELS[case]}, TPOT (ms)"
            yield compare(measure, mine.tpot_ms, other.tpot_ms, at_most=1)


def vllm_rows(options: argparse.Namespace) -> Iterator[Row]:
    inputs, cases = Inputs(options.work), options.case or list(WORKLOADS)
    has_adapters = bool({"adapters", "single"} & {*cases})
    adapters = [inputs.adapter(index) for index in range(len(ADAPTERS) * has_adapters)]
    notes = f"vLLM in {vllm.dtype()}"
    with (
        servers.sublet(inputs) as ours,
        vllm.server(options.vllm, inputs.backbone, adapters) as theirs,
    ):
        for index, adapter in enumerate(adapters):
            ours.deploy(adapter, adapter_name(index))
        for case in cases:
            sides = (partial(drive, one, case) for one in (ours.endpoint, theirs))
            mine, other = map(report.by_field, report.alternate(options.repeats or 2, *sides))
            label = f"135M, exact: {LABELS[case]}"
            if not is_single(case):
                rates = mine.tokens_per_s, other.tokens_per_s
                yield compare(f"{label} (tokens/s)", *rates, notes=notes, key=case)
                continue
            for key in ("ttft", "tpot"):
                times = (getattr(each, f"{key}_ms") for each in (mine, other))
                yield compare(f"{label}, {key.upper()} (ms)", *times, notes=notes, key=key)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    for name in options.model or MODELS:
        for precision in options.precision or GGUF_TYPES:
            yield from model_rows(options, name, precision)


def main() -> None:
    parser = report.parser(__doc__, WORKLOADS)
    add = partial(parser.add_argument, action="append", help="only this; may be repeated")
    add("--model", choices=list(MODELS))
    add("--precision", choices=list(GGUF_TYPES))
    parser.add_argument("--peer", choices=["llama.cpp", "vllm"], default="llama.cpp")
    options = parser.parse_args()
    report.run(vllm_rows if options.peer == "vllm" else rows, options)


if __name__ == "__main__":
    main()
