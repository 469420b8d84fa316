"""The parts that `make bench` runs. Each is saved, or fails, on its own."""

from typing import NamedTuple


class Part(NamedTuple):
    name: str
    title: str
    command: str  # after `python -m load.`
    minutes: float  # on two idle cores with AVX-512, once its inputs are made
    needs_idle: bool = True
    needs_gpu: bool = False  # then it runs only when it is named


def _yardstick(model: str, precision: str, minutes: float) -> Part:
    title = {"exact": "F16", "int8": "Q8_0", "int4": "Q4_0", "bf16": "BF16"}[precision]
    command = f"yardstick --model {model} --precision {precision}"
    return Part(f"yardstick-{model}-{precision}", f"Against llama.cpp's {title}", command, minutes)


def _family(model: str, title: str, minutes: float, *cases: str) -> Part:
    command = " --case ".join([f"yardstick --model {model} --precision exact", *cases])
    return Part("-".join(["families", model, *cases[:1]]), title, command, minutes)


def _case(benchmark: str, case: str, title: str, minutes: float, needs_idle: bool = True) -> Part:
    name = f"{benchmark}-{case}".replace("_", "-")
    return Part(name, title, f"{benchmark} --case {case}", minutes, needs_idle)


def _real_size(name: str, title: str, flags: str, minutes: float) -> Part:
    return Part(f"real-size-{name}", title, f"real_size {flags}", minutes, needs_idle=False)


def _real_delta(name: str, title: str, flags: str, minutes: float) -> Part:
    flags = f"--case delta --preset quality --lines 40 {flags}"
    return _real_size(f"delta-{name}", title, flags, minutes)


def _preset(preset: str) -> Part:
    command = f"deltas --case presets --preset {preset}"
    return Part(f"deltas-presets-{preset}", f"The preset `{preset}`", command, 2.5)


PARTS = (
    _yardstick("135m", "exact", 2.5),
    _yardstick("135m", "int8", 2),
    _yardstick("135m", "int4", 3),
    _yardstick("135m", "bf16", 0.7),
    _yardstick("360m", "exact", 2.7),
    _yardstick("360m", "int8", 2.2),
    _yardstick("1b", "exact", 3),
    _yardstick("1b", "int8", 2.2),
    Part("vllm-adapters", "With LoRAs", "yardstick --peer vllm --case adapters --case single", 4),
    Part("vllm-backbone", "Compiled, with none", "yardstick --peer vllm --case backbone", 2),
    _real_size("int8", "From bfloat16 to `int8`", "--case add --case lora --precision int8", 2),
    _real_size("int4", "From bfloat16 to `int4`", "--case add --case lora --precision int4", 20),
    _real_size("codes", "From 4-bit codes", "--case add --codes --precision int4", 1),
    _real_delta("whole", "A full fine-tune", "--precision int8", 20),
    _real_delta("cut", "A full fine-tune, cut to two layers", "--precision int4 --layers 2", 5),
    _case("real_size", "cold", "A cold start", 0.7),
    _yardstick("4b", "int8", 3),
    _yardstick("4b", "int4", 3),
    Part(
        "yardstick-4b-adapters",
        "Against llama.cpp's Q4_0",
        "yardstick --model 4b --precision int4 --case adapters",
        7,
    ),
    _yardstick("long", "exact", 1),
    _yardstick("long", "int8", 1),
    _family("gemma3", "Gemma 3", 2),
    _family("lfm2", "LFM2", 2.8),
    _family("qwen3.5", "Qwen3.5, with adapters", 4, "adapters"),
    _family("qwen3.5", "Qwen3.5", 3, "backbone", "single"),
    Part("windows", "Gemma 3's windows", "windows", 0.6, needs_idle=False),
    _case("accuracy", "dense", "SmolLM2-135M-Instruct", 0.5, needs_idle=False),
    _case("accuracy", "int4", "The same at 4 bits", 1.5, needs_idle=False),
    _case("accuracy", "experts", "granite-3.1-1b-a400m-instruct", 1, needs_idle=False),
    Part("moe", "granite-3.1-1b-a400m-instruct, a mixture of experts", "moe", 0.8),
    Part("speculation", "Speculation against none", "speculation --repeats 2", 2.8),
    Part("kv-bits", "8-bit KV against 16-bit", "kv_bits", 1.3),
    _case("cold_starts", "adapter", "A cold adapter", 0.4),
    _case("cold_starts", "nothing", "Nothing loaded", 0.7),
    _case("cold_starts", "isolated", "Isolation", 0.3, needs_idle=False),
    _case("cold_starts", "trace", "Bursts", 3.5),
    Part(
        "cold-starts-trace-1b", "Bursts on a model of 1B", "cold_starts --case trace --trace-1b", 3
    ),
    Part("fleet", "Many adapters", "fleet", 1.7),
    _case("rollouts", "deploy", "A new version each step", 0.5),
    _case("rollouts", "grpo", "The GRPO example", 1.5, needs_idle=False),
    _preset("quality"),
    _preset("balanced"),  # which leaves the delta that the next three serve
    _preset("smallest"),
    _case("deltas", "many", "Many fine-tunes", 3.2),
    _case("deltas", "cold", "A cold delta", 0.4),
    _case("deltas", "single", "One client", 0.4),
    _case("deltas", "formats", "One format for every matrix", 4, needs_idle=False),
    Part("mixture-delta", "Granite's 1B mixture, as `balanced`", "mixture_delta", 10, False),
    Part(
        "priority-dense",
        "`priority` calls in a flood of `flex` ones",
        "priority --case dense --repeats 3",
        4,
    ),
    _case(
        "priority", "experts", "`priority` calls in a flood, on granite-3.1-1b-a400m-instruct", 2
    ),
    Part(
        "swapping-others",
        "Chats with KV memory for a quarter of them",
        "swapping --case recompute --case no-reuse",
        3.5,
    ),
    Part(
        "swapping-blocks",
        "The same, against single blocks",
        "swapping --case blocks --repeats 3",
        6,
    ),
    Part(
        "goodput-server",
        "Mixed SLOs at 1.5 times capacity",
        "goodput --case server --repeats 3",
        24,
    ),
    _case(
        "goodput", "simulator", "Simulated: mixed SLOs at 1.5 times capacity", 0.3, needs_idle=False
    ),
    _case("goodput", "sweep", "Simulated: four kinds of traffic on slower devices", 1, False),
    Part(
        "goodput-streams",
        "Plain streams, and the planner's predictions",
        "goodput --case streams --calls 80 --repeats 3",
        10,
    ),
    _case("ablation", "mixed", "Mixed SLOs: goodput (tokens)", 2, needs_idle=False),
    _case("ablation", "documents", "Long documents: goodput (tokens)", 0.4, needs_idle=False),
    _case("ablation", "streams", "Plain streams: calls inside the SLO", 0.3, needs_idle=False),
    _case("ablation", "mesh", "Many models: calls inside the SLO", 2, needs_idle=False),
    Part("fairness", "Two backlogged tenants", "fairness", 1.6),
    _case("neighbours", "beside", "A tenant at the corners of the limits, beside a quiet one", 2.8),
    _case("neighbours", "alone", "Each corner alone", 1, needs_idle=False),
    Part("planning", "Planning a step", "planning", 0.2),
    _case("mesh", "real", "One worker with memory for two of three backbones", 4),
    Part("mesh-long", "Three backbones, with long answers", "mesh --case long --repeats 2", 6),
    _case("mesh", "simulated", "Simulated: 128 models, 4 AMX nodes, 4 A100s", 5, needs_idle=False),
    _case("mesh", "paper", "Simulated: the paper's setting, with 7B models", 5, needs_idle=False),
    _case("mesh", "placement", "Simulated: 100,000 functions", 0.3),
    Part("gpu-host", "The host's share of a GPU's step", "gpu.host", 0.3),
    Part("gpu-engine", "Seeded 8B shapes, with no server", "gpu.engine", 3, needs_gpu=True),
    Part("gpu-serving", "Seeded 8B shapes, over HTTP", "gpu.serving", 5, needs_gpu=True),
    Part("openvino", "OpenVINO", "openvino", 1.1),
    _case("ledger", "overhead", "One call", 0.4),
    _case("ledger", "rate", "The ledger alone", 0.3),
    _case("ledger", "size", "A large ledger", 0.3),
    Part("faults", "Random faults under calls, deploys and batches", "faults", 9.5, False),
    Part("structured", "Structured output", "structured", 1.3),
    Part("embeddings", "Embeddings, 32 texts a call", "embeddings", 1.5),
    Part("encoders", "Encoders from safetensors, 32 texts a call", "encoders", 1.5),
    Part("batches", "Batches", "batches", 1.7),
    Part("command-line", "Starting", "command_line", 0.1),
    _case("cluster_faults", "worker", "Workers killed under load", 1),
    _case("cluster_faults", "services", "Every other part killed in turn", 1.3, needs_idle=False),
    _case("cluster_faults", "credit", "Credit for one call", 0.7, needs_idle=False),
    _case("cluster_sizing", "scaling", "Scaling", 1.2),
    Part(
        "cluster-sizing-scaling-96",
        "Scaling with more users",
        "cluster_sizing --case scaling --users 96",
        1.4,
    ),
    _case("cluster_sizing", "streams", "Open streams", 3.5),
    _case("cluster_sizing", "soak", "A soak", 11, needs_idle=False),
)


def chosen(names: list[str]) -> list[Part]:
    """In the order of `names`. One that is no part's stands for all that begin with it."""
    parts: dict[Part, None] = {}
    for name in names:
        found = [part for part in PARTS if part.name == name]
        found = found or [part for part in PARTS if part.name.startswith(f"{name}-")]
        if not found:
            raise SystemExit(f"No part of the suite is called {name}. --list shows them all.")
        parts |= dict.fromkeys(found)
    return list(parts)
