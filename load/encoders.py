"""Encoders deployed from safetensors, through the API, against bare ONNX Runtime: 32 texts a call.

The bare side runs what torch.onnx exports from the same weights, in this process, with as many
threads as the worker: it tokenises, runs the graph once and reads its output. One client makes one
call at a time, and the sides take turns. All texts of a call are equally long, so no padding is
computed, which would cost the bare side more.
"""

import argparse
import base64
import contextlib
import http.client
import json
import os
import random
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from load.embeddings import TEXTS, Embed, texts_per_s
from load.rig import report
from load.rig.rows import Row, compare
from load.rig.servers import LONG_KEEP_ALIVE_S
from sublet import system
from sublet.text import encoder_tokenizer
from testbed import classifiers, graphs
from testbed.server import Server, Tenant

QUERY = "which of these answers my question best"


class Case(NamedTuple):
    repository: str
    tokens: int
    calls: int  # in each run


CASES = {
    "embeddings": Case(graphs.MINILM_REFERENCE, 32, 8),
    "rerank": Case(classifiers.RERANKER, 128, 2),
    "classify": Case(classifiers.SENTIMENT, 32, 2),
}


def exported(route: str, folder: Path, work: Path) -> Path:
    if not (path := work / f"encoder-{route}.onnx").exists():
        import torch
        from transformers import AutoModel, AutoModelForSequenceClassification

        kind = AutoModel if route == "embeddings" else AutoModelForSequenceClassification
        model = kind.from_pretrained(folder, attn_implementation="eager")
        names = ["input_ids", "attention_mask", *["token_type_ids"] * (route != "classify")]
        inputs = {name: torch.tril(torch.ones(2, 8, dtype=torch.long), 6) for name in names}
        axes = {name: {0: "texts", 1: "tokens"} for name in names}

        class First(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.model = model

            def forward(self, *values):
                return self.model(**dict(zip(names, values, strict=True)))[0]

        options = {"input_names": names, "dynamic_axes": axes, "dynamo": False}
        torch.onnx.export(First().eval(), tuple(inputs.values()), path, **options)
    return path


def bare(route: str, folder: Path, work: Path) -> Embed:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = system.usable_cores()
    session = onnxruntime.InferenceSession(exported(route, folder, work), options)
    tokenizer = encoder_tokenizer.read(folder, lowercases=False)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}

    def run(texts: list[str]) -> np.ndarray:
        encodings = tokenizer.encode_batch(
            [(QUERY, t) for t in texts] if route == "rerank" else texts
        )
        feeds = {
            input.name: np.array([getattr(each, fields[input.name]) for each in encodings])
            for input in session.get_inputs()
        }
        [output] = session.run(None, feeds)
        if route == "embeddings":
            sums = output.sum(1)
            return sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return classifiers.softmax(output) if route == "classify" else output[:, 0]

    return run


def served(
    connection: http.client.HTTPConnection, tenant: Tenant, route: str, texts: list[str]
) -> np.ndarray:
    body = {"query": QUERY, "documents": texts} if route == "rerank" else {"input": texts}
    body |= {"encoding_format": "base64"} if route == "embeddings" else {}
    headers = {"Authorization": f"Bearer {tenant.key}", "Content-Type": "application/json"}
    connection.request(
        "POST", f"/v1/{route}", json.dumps(body | {"model": route}).encode(), headers
    )
    reply = json.load(connection.getresponse())
    if route == "rerank":
        in_order = sorted(reply["results"], key=lambda result: result["index"])
        return np.array([result["relevance_score"] for result in in_order])
    if route == "classify":
        return np.array([row["probs"] for row in reply["data"]])
    return np.stack(
        [np.frombuffer(base64.b64decode(row["embedding"]), "<f4") for row in reply["data"]]
    )


def make_calls(route: str, folder: Path) -> list[list[str]]:
    """Each word is one token."""
    case, tokenizer = CASES[route], encoder_tokenizer.read(folder, lowercases=False)
    words = sorted(word for word in tokenizer.get_vocab() if word.isascii() and word.isalpha())
    framing = tokenizer.encode(QUERY, "") if route == "rerank" else tokenizer.encode("")
    choices = partial(random.Random(0).choices, words, k=case.tokens - len(framing))
    return [[" ".join(choices()) for _ in range(TEXTS)] for _ in range(1 + case.calls)]


def rows(options: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=options.work) as temporary, Server(temporary) as server:
        tenant = server.tenant(credit="1000")
        for route in options.case or CASES:
            repository, tokens, _ = CASES[route]
            folder = classifiers.real_folder(repository)
            tenant.deploy(folder, route, keep_alive_s=LONG_KEEP_ALIVE_S)
            theirs = bare(route, folder, options.work)
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as link:
                sides = partial(served, link, tenant, route), theirs
                warm_up, *calls = make_calls(route, folder)
                difference = np.abs(np.subtract(*(side(warm_up) for side in sides))).max()
                runs = (partial(texts_per_s, side, calls) for side in sides)
                speeds = report.alternate(options.repeats, *runs)
            measure = f"/{route}, {tokens} tokens, against bare ONNX Runtime (texts/s)"
            notes = f"{repository.partition('/')[2]}; outputs differ by {difference:.0e} at most"
            yield compare(measure, *speeds, at_least=0.8, notes=notes)


def main() -> None:
    report.run(rows, report.parser(__doc__, CASES, repeats=7).parse_args())


if __name__ == "__main__":
    main()
