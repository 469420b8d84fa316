"""The workload's calls, sent to a real server, with the time of every token."""

import contextlib
import json
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec

from load.rig.client import TIMEOUT_S, Endpoint, RequestFailed, random_prompt
from sublet.simulation.workload import Outcome, WorkloadCall

FORCED_TOKEN = 70  # one character, in any vocabulary that starts with the bytes


def send(
    endpoint: Endpoint, call: WorkloadCall, prompt: list[int], until_s: float = math.inf
) -> Outcome:
    """Hangs up at `until_s` on `time.perf_counter`, with the tokens that had come by then."""
    body = _body(endpoint, call) | {"prompt": prompt}
    sent_s, times_s = time.perf_counter(), []
    try:
        for _ in _tokens(endpoint, body, until_s):
            times_s.append(time.perf_counter())
    except TimeoutError:
        if math.isinf(until_s):
            raise
    else:
        if len(times_s) not in (0, call.output_tokens):
            raise RequestFailed(f"{len(times_s)} tokens came instead of {call.output_tokens}.")
    return Outcome(call, sent_s, times_s)


def send_stages(
    endpoint: Endpoint, first: WorkloadCall, seed: str, until_s: float = math.inf
) -> list[Outcome]:
    """A call, then the later stages of its workflow, unless one is refused."""
    outcomes = []
    for stage in (first, *first.then):
        if outcomes:
            time.sleep(stage.arrival_s)
        prompt = random_prompt(stage.prompt_tokens, f"{seed}/{len(outcomes)}")
        outcomes.append(send(endpoint, stage, prompt, until_s))
        if not outcomes[-1].complete:
            break
    return outcomes


def replay(
    endpoint: Endpoint, calls: Sequence[WorkloadCall], seed: str, seconds: float = math.inf
) -> list[Outcome]:
    """Sends each call on time, whatever has become of the others. All hang up after `seconds`."""
    _forced_text(endpoint, calls[0].function)
    started_s, sent = time.perf_counter(), []
    with ThreadPoolExecutor(len(calls)) as callers:
        for index, call in enumerate(calls):
            sleep_until(started_s + call.arrival_s)
            sent.append(
                callers.submit(send_stages, endpoint, call, f"{seed}/{index}", started_s + seconds)
            )
    return [outcome for each in sent for outcome in each.result()]


@contextlib.contextmanager
def flood(
    endpoint: Endpoint, call: WorkloadCall, clients: int, until_s: float
) -> Iterator[list[Outcome]]:
    """Each client repeats the call with new prompts. The list is whole after the block."""
    outcomes: list[Outcome] = []

    def repeat(client: int) -> None:
        while (now_s := time.perf_counter()) < until_s:
            prompt = random_prompt(call.prompt_tokens, f"{client}/{now_s}")
            outcomes.append(send(endpoint, call, prompt, until_s))

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(repeat, client) for client in range(clients)]
        yield outcomes
    for each in running:
        each.result()


def fixed(function: str, prompt_tokens: int, output_tokens: int, **fields: object) -> WorkloadCall:
    """A call that states its length. The endpoint's key decides the tenant."""
    return WorkloadCall(
        arrival_s=0.0,
        tenant="",
        function=function,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        **{"max_tokens": output_tokens} | fields,
    )


def sleep_until(at_s: float) -> None:
    time.sleep(max(0, at_s - time.perf_counter()))


def ttfts_ms(outcomes: Iterable[Outcome]) -> list[float]:
    return [1000 * (each.token_times_s[0] - each.sent_s) for each in outcomes if each.token_times_s]


def percentile(values: Iterable[float], percent: float) -> float:
    """By nearest rank, so it is a value that was seen."""
    ordered = sorted(values)
    return ordered[math.ceil(len(ordered) * percent / 100) - 1] if ordered else math.nan


def _body(endpoint: Endpoint, call: WorkloadCall) -> dict:
    body = endpoint.choose(call.function) | {
        "max_tokens": call.max_tokens,
        "service_tier": call.tier,
        "slo": msgspec.to_builtins(call.slo) or None,
        "workflow": msgspec.to_builtins(call.workflow),
    }
    if call.output_tokens < call.max_tokens:
        # max_tokens would give the length away. So the model repeats one character, and a stop
        # string ends the answer at a point that the scheduler cannot see coming.
        body["logit_bias"] = {FORCED_TOKEN: 100}
        body["stop"] = _forced_text(endpoint, call.function) * call.output_tokens
    return body


_forced_texts: dict[str, str] = {}


def _forced_text(endpoint: Endpoint, function: str) -> str:
    """Asked once of each server: its functions share a vocabulary."""
    if endpoint.url not in _forced_texts:
        body = {"prompt": [FORCED_TOKEN], "max_tokens": 1, "logit_bias": {FORCED_TOKEN: 100}}
        [event] = _tokens(endpoint, endpoint.choose(function) | body, math.inf)
        _forced_texts[endpoint.url] = json.loads(event)["choices"][0]["text"]
    return _forced_texts[endpoint.url]


def _tokens(endpoint: Endpoint, body: dict, until_s: float) -> Iterator[bytes]:
    """Each token's event, unparsed; none after a 429. With logprobs, every token has an event."""
    body |= {"stream": True, "logprobs": 0, "temperature": 0, "ignore_eos": True}
    with endpoint.post(body) as connection:
        socket = connection.sock

        def limit_wait() -> None:
            left_s = until_s - time.perf_counter()
            if left_s <= 0:
                raise TimeoutError
            socket.settimeout(min(left_s, TIMEOUT_S))

        limit_wait()
        response = connection.getresponse()
        if response.status == 429:
            return
        if response.status != 200:
            raise RequestFailed(f"HTTP {response.status}: {response.read().decode()}")
        for line in response:
            if b'"token_logprobs"' in line:
                yield line.removeprefix(b"data: ")
            elif line.startswith(b'data: {"error"'):
                raise RequestFailed(line.decode())
            limit_wait()
