"""What decoding under a JSON schema costs a token, on SmolLM2-135M through `sublet serve`.

Each client streams a chat that asks for a list of people. One side adds a schema with strings,
numbers, enums and nested arrays, which needs more tokens than the answer may have. The other
ignores the end token, so both write the same number of tokens, sampled at temperature 1. A token's
time is from a stream's first text to its end, averaged over the clients. Speculation is
off, as it would draft the schema's keys.

The first call with a schema also starts the tenant's mask process, and is shown apart.
"""

import argparse
import json
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from load.rig import report, servers
from load.rig.inputs import Inputs
from load.rig.rows import Row, compare

CLIENTS = {"1-client": 1, "16-clients": 16}
MOST_RATIO = 1.05
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["engineer", "teacher", "nurse", "farmer"]},
        "hobbies": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
        "is_retired": {"type": "boolean"},
    },
    "required": ["name", "age", "role", "hobbies", "is_retired"],
    "additionalProperties": False,
}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 100}
SHAPED = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "p", "schema": PEOPLE}}
}
FREE = {"ignore_eos": True}
ASKED = "Invent people, as a JSON list with each one's name, age, role, hobbies and is_retired."


class Times(NamedTuple):
    ttft_ms: float
    tpot_ms: float


def stream(ours: servers.Sublet, fields: dict, tokens: int, seed: int) -> Times:
    body = fields | {
        "model": servers.BACKBONE_NAME,
        "messages": [{"role": "user", "content": ASKED}],
        "max_tokens": tokens,
        "temperature": 1,
        "seed": seed,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    began_s = time.perf_counter()
    with ours.tenant.http.stream("POST", "/v1/chat/completions", json=body) as response:
        lines = [
            (time.perf_counter(), line) for line in response.raise_for_status().iter_lines() if line
        ]
    (first_s, _), (last_s, usage) = lines[0], lines[-2]
    if json.loads(usage.removeprefix("data: "))["usage"]["completion_tokens"] != tokens:
        raise SystemExit("An answer ended early, so the sides cannot be compared.")
    return Times(1000 * (first_s - began_s), 1000 * (last_s - first_s) / (tokens - 1))


def run(ours: servers.Sublet, fields: dict, clients: int, tokens: int, repeat: int) -> Times:
    seeds = range(repeat * clients, (repeat + 1) * clients)
    with ThreadPoolExecutor(clients) as pool:
        times = list(pool.map(partial(stream, ours, fields, tokens), seeds))
    return Times(*map(statistics.fmean, report.by_field(times)))


def rows(options: argparse.Namespace) -> Iterator[Row]:
    tokens = options.tokens
    with servers.sublet(Inputs(options.work)) as ours:
        stream(ours, FREE, tokens, 0)
        yield Row("TTFT of a tenant's first schema (ms)", stream(ours, SHAPED, 2, 0).ttft_ms)
        for case in options.case or CLIENTS:
            sides = (partial(run, ours, fields, CLIENTS[case], tokens) for fields in (SHAPED, FREE))
            shaped, free = map(report.by_field, report.alternate(options.repeats, *sides))
            label = f"{case.replace('-', ' ')}, a schema against none"
            yield compare(f"{label}: TPOT (ms)", shaped.tpot_ms, free.tpot_ms, at_most=MOST_RATIO)
            yield compare(f"{label}: TTFT (ms)", shaped.ttft_ms, free.ttft_ms)


def main() -> None:
    parser = report.parser(__doc__, CLIENTS, repeats=5)
    parser.add_argument("--tokens", type=int, default=128, help="in each answer")
    report.run(rows, parser.parse_args())


if __name__ == "__main__":
    main()
