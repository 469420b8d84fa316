"""Streamed completions from any OpenAI-compatible server, at little cost to the cores it shares."""

import contextlib
import http.client
import json
import random
import statistics
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from urllib.parse import urlsplit

TIMEOUT_S = 600
PROMPT_TOKEN_IDS = range(200, 20_000)
PROMPT_TOKENS, OUTPUT_TOKENS = 128, 64  # of the usual request


class RequestFailed(Exception):
    pass


class Timing(NamedTuple):
    ttft_ms: float
    tpot_ms: float


class Result(NamedTuple):
    tokens_per_s: float
    ttft_ms: float
    tpot_ms: float
    failures: int


class Endpoint(NamedTuple):
    url: str
    key: str
    # The fields of a request that select a model, given its name.
    choose: Callable[[str], dict] = lambda name: {"model": name}

    @contextlib.contextmanager
    def post(
        self, body: dict, timeout_s: float = TIMEOUT_S
    ) -> Iterator[http.client.HTTPConnection]:
        """A new connection, on which a completion has been asked for."""
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=timeout_s)
        with contextlib.closing(connection):
            connection.request("POST", "/v1/completions", json.dumps(body), headers)
            yield connection

    def complete(self, model: str, prompt: list[int], output_tokens: int) -> Timing:
        body = self.choose(model) | {
            "prompt": prompt,
            "max_tokens": output_tokens,
            "ignore_eos": True,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        sent = time.perf_counter()
        with self.post(body) as connection:
            first_text, last_event = _read_stream(connection.getresponse())
            ended = time.perf_counter()
        if (last_event.get("usage") or {}).get("completion_tokens") != output_tokens:
            raise RequestFailed(f"{model} did not give {output_tokens} tokens: {last_event}")
        first_text = first_text or ended
        tpot_s = (ended - first_text) / max(1, output_tokens - 1)
        return Timing(1000 * (first_text - sent), 1000 * tpot_s)

    def closed_loop(
        self,
        plans: list[list[str]],
        seed: str,
        prompt_tokens: int = PROMPT_TOKENS,
        output_tokens: int = OUTPUT_TOKENS,
        counts_failures: bool = False,
    ) -> Result:
        """Each plan is one client, which calls its models one after another.

        Never give a server the same seed twice: it would find the prompts in its cache.
        """

        def follow(index: int) -> list[Timing]:
            timings = []
            for turn, model in enumerate(plans[index]):
                prompt = random_prompt(prompt_tokens, f"{seed}/{index}/{turn}")
                try:
                    timings.append(self.complete(model, prompt, output_tokens))
                except (RequestFailed, OSError, http.client.HTTPException) as error:
                    errors.append(error)
            return timings

        errors: list[Exception] = []
        started = time.perf_counter()
        with ThreadPoolExecutor(len(plans)) as clients:
            timings = [each for client in clients.map(follow, range(len(plans))) for each in client]
        elapsed_s = time.perf_counter() - started
        if errors and not (counts_failures and timings):
            raise errors[0]
        ttft_ms, tpot_ms = map(statistics.median, zip(*timings, strict=True))
        return Result(len(timings) * output_tokens / elapsed_s, ttft_ms, tpot_ms, len(errors))

    def warm_up(self, models: list[str], seed: str) -> None:
        self.closed_loop([[model] for model in models], f"warm-up/{seed}", 8, 2)

    def ttft_ms(self, model: str, prompt_tokens: int = PROMPT_TOKENS) -> float:
        """Of a prompt that no server has seen."""
        return self.complete(model, random_prompt(prompt_tokens, uuid.uuid4().hex), 1).ttft_ms


def random_prompt(tokens: int, seed: str) -> list[int]:
    return random.Random(seed).choices(PROMPT_TOKEN_IDS, k=tokens)


def _read_stream(response: http.client.HTTPResponse) -> tuple[float | None, dict]:
    """When the first text came, and the last event. The events between are not parsed."""
    if response.status != 200:
        raise RequestFailed(f"HTTP {response.status}: {response.read().decode()}")
    first_text, event = None, b"{}"
    for line in response:
        if not line.startswith(b"data: {"):
            continue
        event = line.removeprefix(b"data: ")
        if first_text is None and any(c["text"] for c in json.loads(event).get("choices", [])):
            first_text = time.perf_counter()
    return first_text, json.loads(event)
