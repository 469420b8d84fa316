"""Calls that keep a receipt, and an audit of the ledger against what their clients received."""

import contextlib
import http.client
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

import msgspec

from load.rig.client import Endpoint
from load.rig.rows import Row, none
from sublet_client.rest import RestClient

PLAN_VARIABLE = "SUBLET_TRAFFIC"
TIMEOUT_S = 120
PROMPT_TOKEN_IDS, PROMPT_TOKENS = range(20, 110), 32  # which any vocabulary has
SETTLE_S = 60  # a killed gateway's lease takes up to 40 s to lapse


class Receipt(msgspec.Struct, kw_only=True):
    seed: int = 0  # of the prompt
    id: str | None = None
    is_stream: bool = False
    text: str = ""
    tokens: int = 0  # that it received, if it asked for log-probabilities
    usage: dict | None = None  # only if the client read the response to its end
    error: str | None = None
    times_s: list[float] = []  # of its events, on the machine's monotonic clock

    @property
    def longest_gap_s(self) -> float:
        return max((after - before for before, after in pairwise(self.times_s)), default=0.0)


class Plan(msgspec.Struct, kw_only=True):
    """Each call draws one of the URLs, keys and models, and a length in the range."""

    urls: list[str]
    keys: list[str]
    models: list[str]
    tokens: tuple[int, int]
    streamed_share: float = 1.0
    fields: dict = {}  # for each request's body
    path: str = ""  # of the receipts


def call(url: str, key: str, model: str, seed: int, tokens: int, streams=True, **fields) -> Receipt:
    """A greedy completion, with no retry. A failure is in the receipt."""
    receipt = Receipt(seed=seed, is_stream=streams)
    prompt = random.Random(seed).choices(PROMPT_TOKEN_IDS, k=PROMPT_TOKENS)
    body = {"model": model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
    body["ignore_eos"] = True
    body |= {"stream": True, "stream_options": {"include_usage": True}} if streams else {}
    try:
        with Endpoint(url, key).post(body | fields, TIMEOUT_S) as connection:
            response, last = connection.getresponse(), {}
            receipt.id = response.getheader("x-request-id")
            is_stream = streams and response.status == 200
            for data in _events(response) if is_stream else [response.read()]:
                last = json.loads(data)
                if "error" in last:
                    receipt.error = last["error"]["code"]
                    return receipt
                receipt.times_s.append(time.monotonic())
                for choice in last["choices"]:
                    receipt.text += choice["text"]
                    receipt.tokens += len((choice["logprobs"] or {}).get("tokens", ()))
            receipt.usage = last["usage"]
    except (OSError, ValueError, http.client.HTTPException) as error:
        receipt.error = type(error).__name__
    return receipt


@contextlib.contextmanager
def locust(plan: Plan, users: int) -> Iterator[list[Receipt]]:
    """Traffic while the block runs. The list is filled at its end, once the last call has ended."""
    receipts: list[Receipt] = []
    command = [
        sys.executable,
        "-m",
        "locust",
        "-f",
        Path(__file__).with_name("users") / "audited.py",
    ]
    command += f"--headless --only-summary --loglevel ERROR --users {users}".split()
    command += f"--spawn-rate {users} --stop-timeout {TIMEOUT_S}".split()
    with tempfile.NamedTemporaryFile() as file, tempfile.TemporaryFile("w+") as log:
        plan = msgspec.structs.replace(plan, path=file.name)
        environment = os.environ | {PLAN_VARIABLE: msgspec.json.encode(plan).decode()}
        with subprocess.Popen(command, env=environment, stdout=log, stderr=log) as swarm:
            try:
                while not Path(file.name).stat().st_size:
                    if swarm.poll() is not None:
                        log.seek(0)
                        raise SystemExit(f"Locust failed:\n{log.read()}")
                    time.sleep(0.1)
                yield receipts
                swarm.terminate()
                swarm.wait()
            finally:
                swarm.kill()
        receipts += msgspec.json.Decoder(Receipt).decode_lines(file.read())


def mischarged(admin: RestClient, receipts: Sequence[Receipt]) -> list[Receipt]:
    """The finished calls that lack exactly one charge, equal to their usage at its prices."""
    records: dict[str, list] = {}
    for record in admin.items("/admin/usage/records", by="cursor"):
        records.setdefault(record["request_id"], []).append(record)

    def is_right(usage: dict, found: list[dict]) -> bool:
        if len(found) != 1:
            return False
        [record], cached = found, usage["prompt_tokens_details"]["cached_tokens"]
        prompt, output = usage["prompt_tokens"], usage["completion_tokens"]
        paid = {"input": prompt - cached, "cached": cached, "output": output}
        cost = sum(tokens * Decimal(record[f"price_{kind}"]) for kind, tokens in paid.items())
        cost *= Decimal(record["price_multiplier"]) / 1_000_000
        counted = [record[f"{kind}_tokens"] for kind in paid]
        return counted == [prompt, cached, output] and Decimal(record["cost"]) == cost

    return [r for r in receipts if r.usage and not is_right(r.usage, records.get(r.id, []))]


def audit(admin: RestClient, receipts: Sequence[Receipt]) -> Iterator[Row]:
    """Call it when the traffic has ended."""
    ledger_rows = list(settled(admin))
    finished = sum(receipt.usage is not None for receipt in receipts)
    notes = f"the others: {errors(receipts) or 'none'}"
    yield Row("responses that a client finished", finished, notes, at_least=1)
    yield none(
        "of those, without exactly one charge equal to their usage",
        len(mischarged(admin, receipts)),
    )
    yield from ledger_rows


def settled(admin: RestClient) -> Iterator[Row]:
    deadline = time.monotonic() + SETTLE_S
    while (ledger := admin.get("/admin/ledger"))["open_holds"] and time.monotonic() < deadline:
        time.sleep(1)
    yield none("holds left open", ledger["open_holds"])
    yield none("differences in the ledger", len(ledger["problems"]), " ".join(ledger["problems"]))


def errors(receipts: Sequence[Receipt]) -> str:
    return tally(Counter(receipt.error for receipt in receipts if receipt.error))


def tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())


def _events(response: http.client.HTTPResponse) -> Iterator[bytes]:
    for line in response:
        if line.startswith(b"data: [DONE]"):
            return
        if line.startswith(b"data: "):
            yield line.removeprefix(b"data: ")
    raise http.client.IncompleteRead(b"")
