"""`sublet serve --device cuda` over HTTP, on seeded weights in the shapes of Llama 3.1 8B.

The backbone is bfloat16, and so are its 64 LoRAs, of rank 16 on all seven projections. A call has
128 tokens in and 32 to 224 out, so that calls join and leave the batch all the time. Each client
makes its next call when the last has ended. Speculation is off, as noise repeats itself.

It needs about 45 GB of disk. --interpreter tries the script on a CPU, with a tiny model.
"""

import argparse
import os
import random
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from load.gpu import inputs
from load.rig import report, servers
from load.rig.client import Endpoint, Result, random_prompt
from load.rig.inputs import adapter_name
from load.rig.rows import Row
from testbed.server import wait_until

LORAS, CALLS, DEPLOYS_AT_ONCE = 64, 4, 8
PROMPT_TOKENS, OUTPUT_TOKENS, LONG_PROMPT_TOKENS = 128, (32, 224), 8000
# A real worker refuses to run on CPU tensors.
NO_GPU = """
import sys
if sys.orig_argv[-2:-1] == ["worker"]:
    from sublet.worker import devices
    devices.find_gpu = lambda: None
"""


def closed_loop(endpoint: Endpoint, models: list[str], seed: str, scale: int) -> Result:
    """A client for each model. Lengths are divided by `scale`."""

    def follow(index: int) -> list:
        draw, calls = random.Random(index), []
        for turn in range(max(1, CALLS // scale)):
            prompt = random_prompt(PROMPT_TOKENS // scale, f"{seed}/{index}/{turn}")
            tokens = draw.randint(*OUTPUT_TOKENS) // scale + 1
            calls.append((tokens, *endpoint.complete(models[index], prompt, tokens)))
        return calls

    started_s = time.perf_counter()
    with ThreadPoolExecutor(len(models)) as clients:
        calls = [call for own in clients.map(follow, range(len(models))) for call in own]
    tokens, ttfts_ms, tpots_ms = zip(*calls, strict=True)
    speed = sum(tokens) / (time.perf_counter() - started_s)
    return Result(speed, statistics.median(ttfts_ms), statistics.median(tpots_ms), 0)


def measure(ours: servers.Sublet, names: list[str], repeats: int, scale: int) -> Iterator[Row]:
    bare, endpoint = servers.BACKBONE_NAME, ours.endpoint
    yield Row("a cold LoRA's first token (ms)", endpoint.ttft_ms(names[0], PROMPT_TOKENS // scale))
    for title, models in [
        (f"{len(names)} clients on {len(names)} LoRAs", names),
        (f"{len(names)} clients on the backbone", [bare] * len(names)),
        ("one client on a LoRA", names[:1]),
        ("one client on the backbone", [bare]),
    ]:
        _, *runs = (
            closed_loop(endpoint, models, f"{title}/{n}", scale) for n in range(1 + repeats)
        )
        speeds, ttfts_ms, tpots_ms, _ = report.by_field(runs)
        if len(models) > 1:
            yield Row(f"{title} (tokens/s)", statistics.median(speeds))
        yield Row(f"{title}: TTFT (ms)", statistics.median(ttfts_ms))
        yield Row(f"{title}: TPOT (ms)", statistics.median(tpots_ms))
    tokens = LONG_PROMPT_TOKENS // scale**2
    timing = endpoint.complete(names[0], random_prompt(tokens, "long"), OUTPUT_TOKENS[0] // scale)
    yield Row(f"a prompt of {tokens:,} tokens on a LoRA: TTFT (ms)", timing.ttft_ms)
    yield Row(f"a prompt of {tokens:,} tokens on a LoRA: TPOT (ms)", timing.tpot_ms)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    config, loras, scale = (
        (inputs.TINY, 2, 32) if options.interpreter else (inputs.LLAMA_8B, LORAS, 1)
    )
    seeded = inputs.Offline(options.work / f"gpu-{config['hidden_size']}", config)
    names, started_s = [adapter_name(index) for index in range(loras)], time.monotonic()

    def say(stage: str) -> None:
        print(f"  {stage} after {time.monotonic() - started_s:.0f} s", file=sys.stderr)

    def deploy(index: int) -> None:
        ours.deploy(seeded.adapter(index), names[index])

    say(f"{seeded.backbone} is written")
    environment = {"SUBLET_DEVICE": "cuda", "TRITON_INTERPRET": str(int(options.interpreter))}
    if options.interpreter:
        (seeded.work / "sitecustomize.py").write_text(NO_GPU)
        paths = [str(seeded.work), os.environ.get("PYTHONPATH", "")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    with servers.sublet(seeded, "auto", **environment) as ours:
        try:
            say("the backbone is added")
            with ThreadPoolExecutor(DEPLOYS_AT_ONCE) as deploys:
                list(deploys.map(deploy, range(loras)))
            say("the LoRAs are deployed")
            wait_until(ours.profile, servers.PROFILE_TIMEOUT_S)
            yield from measure(ours, names, options.repeats, scale)
        except BaseException:
            print(ours.server.log, file=sys.stderr)
            raise


def main() -> None:
    parser = report.parser(__doc__, repeats=3)
    parser.add_argument("--interpreter", action="store_true", help="on the CPU, to try the script")
    report.run(rows, parser.parse_args())


if __name__ == "__main__":
    main()
