"""The KV that a call of 8,000 tokens takes, in the shapes of Gemma 3 270M.

A layer needs 16-bit keys and values for its window, or with none for every token. Sublet's figure
is the most that its worker reports, with whatever the prefix cache keeps.
"""

import argparse
from collections.abc import Iterator

from load.rig import report, resources, servers
from load.rig.client import OUTPUT_TOKENS, random_prompt
from load.rig.inputs import BYTES_PER_VALUE
from load.rig.rows import Row, compare
from load.yardstick import MODELS
from testbed.server import wait_until

TOKENS, POLL_S = 8000, 0.1


def rows(options: argparse.Namespace) -> Iterator[Row]:
    inputs, seen_bytes = MODELS["gemma3"].inputs(options.work), []
    with servers.sublet(inputs) as ours:
        wait_until(ours.profile, servers.PROFILE_TIMEOUT_S)

        def look() -> None:
            seen_bytes.append(ours.server.worker_status()["kv_bytes"])

        with resources.every(POLL_S, look):
            prompt = random_prompt(TOKENS - OUTPUT_TOKENS, "windows")
            ours.endpoint.complete(servers.BACKBONE_NAME, prompt, OUTPUT_TOKENS)
        look()
    mixers = [layer.mixer for layer in inputs.shape.layers]
    token_mb = 2 * mixers[0].cache.width * BYTES_PER_VALUE / resources.MB
    need_mb = token_mb * sum(mixer.window or TOKENS for mixer in mixers)
    yield compare(
        f"KV at {TOKENS:,} tokens, against what the windows need (MB)",
        [max(seen_bytes) / resources.MB],
        [need_mb],
        at_most=1.2,
        notes=f"{token_mb * TOKENS * len(mixers):.0f} MB if every layer kept all",
    )


def main() -> None:
    report.run(rows, report.parser(__doc__).parse_args())


if __name__ == "__main__":
    main()
