"""Embeddings through the API against bare ONNX Runtime: all-MiniLM-L6-v2, 32 texts a call.

One client makes one call at a time, asks for base64 as OpenAI's SDK does, and decodes the vectors.
The bare side does the same work in this process, with as many threads as the worker: it tokenises,
pads to the longest text, runs the graph once, pools and normalises. The sides take turns.

In `even`, every text has 32 tokens and in `long` 128, so neither side computes any padding, and the
ratio is the cost of serving. In `mixed` they have 8 to 64, and Sublet gains by grouping them.
"""

import argparse
import base64
import contextlib
import http.client
import json
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from load.rig import report
from load.rig.rows import Row, compare
from load.rig.servers import LONG_KEEP_ALIVE_S
from sublet import system
from testbed.graphs import minilm_folder
from testbed.server import Server, Tenant

TEXTS = 32
TOKENS = {"even": (32, 32), "long": (128, 128), "mixed": (8, 64)}
SETTLE_S = 0.2  # the bare side's threads spin on for a while after their last run

Embed = Callable[[list[str]], np.ndarray]


def bare(folder: Path, tokenizer: Tokenizer) -> Embed:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = system.usable_cores()
    session = onnxruntime.InferenceSession(folder / "onnx" / "model.onnx", options)

    def embed(texts: list[str]) -> np.ndarray:
        encodings = tokenizer.encode_batch(texts)
        ids = np.array([each.ids for each in encodings])
        mask = np.array([each.attention_mask for each in encodings])
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        sums = np.einsum("btd,bt->bd", session.run(None, feeds)[0], mask.astype(np.float32))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    return embed


def served(connection: http.client.HTTPConnection, tenant: Tenant, texts: list[str]) -> np.ndarray:
    body = json.dumps({"model": "minilm", "input": texts, "encoding_format": "base64"}).encode()
    headers = {"Authorization": f"Bearer {tenant.key}", "Content-Type": "application/json"}
    connection.request("POST", "/v1/embeddings", body, headers)
    data = json.load(connection.getresponse())["data"]
    return np.stack([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in data])


def make_calls(tokenizer: Tokenizer, case: str, count: int) -> list[list[str]]:
    """Each word is one token, and the tokenizer adds two."""
    words = sorted(word for word in tokenizer.get_vocab() if word.isascii() and word.isalpha())
    seeded = random.Random(0)
    sizes = ([seeded.randint(*TOKENS[case]) - 2 for _ in range(TEXTS)] for _ in range(count))
    return [[" ".join(seeded.choices(words, k=size)) for size in call] for call in sizes]


def texts_per_s(embed: Embed, calls: list[list[str]], _: int) -> float:
    time.sleep(SETTLE_S)
    started_s = time.perf_counter()
    return sum(len(embed(texts)) for texts in calls) / (time.perf_counter() - started_s)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    folder = Path(minilm_folder())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.enable_padding()
    with tempfile.TemporaryDirectory(dir=options.work) as temporary, Server(temporary) as server:
        tenant = server.tenant(credit="1000")
        tenant.deploy(folder, "minilm", keep_alive_s=LONG_KEEP_ALIVE_S)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            sides = partial(served, connection, tenant), bare(folder, tokenizer)
            for case in options.case or TOKENS:
                warm_up, *calls = make_calls(tokenizer, case, options.calls + 1)
                cosine = np.prod([side(warm_up) for side in sides], axis=0).sum(axis=1).min()
                runs = (partial(texts_per_s, side, calls) for side in sides)
                speeds = report.alternate(options.repeats, *runs)
                tokens = " to ".join(map(str, sorted({*TOKENS[case]})))
                measure = f"texts of {tokens} tokens, against bare ONNX Runtime (texts/s)"
                yield compare(measure, *speeds, at_least=0.8, notes=f"least cosine {cosine:.5f}")


def main() -> None:
    parser = report.parser(__doc__, TOKENS, repeats=7)
    parser.add_argument("--calls", type=int, default=8, help="in each run")
    report.run(rows, parser.parse_args())


if __name__ == "__main__":
    main()
