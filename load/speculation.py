"""Speculation against none, on SmolLM2-135M-Instruct through `sublet serve`.

Two servers take turns with the same calls, and must give the same answers. A side's time is that
of its whole calls, prompts included. Each run has a new tenant, so no call finds its own answer in
the history. Grounded work is greedy, and open chat is sampled at temperature 1.
"""

import argparse
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from load.rig import report, servers, texts
from load.rig.inputs import Inputs
from load.rig.rows import Row, compare, none, number
from testbed.server import Tenant, wait_until

LEAST_GAIN, LEAST_SPEED = 1.7, 0.95
TENANT_NUMBERS = itertools.count()


class Answer(NamedTuple):
    text: str
    tokens: int


class Run(NamedTuple):
    seconds: float
    answers: list[Answer]
    events: Counter

    def __str__(self) -> str:
        return f"{self.seconds} s"


Ask = Callable[..., tuple[dict, Answer]]


def ask(tenant: Tenant, tokens: int, messages: list[dict], **fields) -> tuple[dict, Answer]:
    body = {"model": servers.BACKBONE_NAME, "messages": messages, "max_tokens": tokens} | fields
    reply = tenant.call("POST", "/v1/chat/completions", json=body)
    message = reply["choices"][0]["message"]
    calls = [call["function"] for call in message.get("tool_calls") or []]
    return message, Answer(f"{message['content']} {calls}", reply["usage"]["completion_tokens"])


def questions(asked: list[str], temperature: float, clients: int, ask: Ask) -> list[Answer]:
    def one(seed: int, text: str) -> Answer:
        return ask([{"role": "user", "content": text}], temperature=temperature, seed=seed)[1]

    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(one, itertools.count(), asked))


def tool_loops(ask: Ask) -> list[Answer]:
    answers = []
    for instructions, tools, turns in texts.TOOL_LOOPS:
        messages = [{"role": "system", "content": instructions}]
        offered = {"tools": [tool(*one) for one in tools.items()], "tool_choice": "required"}
        for turn in turns:
            messages.append({"role": "user", "content": turn})
            message, answer = ask(messages, temperature=0, parallel_tool_calls=False, **offered)
            answers.append(answer)
            messages += [message] + [
                {"role": "tool", "tool_call_id": call["id"], "content": "Done."}
                for call in message.get("tool_calls") or []
            ]
    return answers


def tool(name: str, arguments: dict[str, str]) -> dict:
    properties = {key: {"type": kind} for key, kind in arguments.items()}
    schema = {"type": "object", "properties": properties, "required": list(arguments)}
    schema["additionalProperties"] = False
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}


GROUNDED = {
    "editing": partial(questions, texts.EDITS, 0, 1),
    "extraction": partial(questions, texts.EXTRACTIONS, 0, 1),
    "summaries": partial(questions, texts.SUMMARIES, 0, 1),
    "tool loops": tool_loops,
}
UNAIDED = {
    "open chat": partial(questions, texts.CHATS[:6], 1, 1),
    "open chat, 16 clients": partial(questions, texts.CHATS, 1, 16),
}


def run(ours: servers.Sublet, work: Callable[[Ask], list[Answer]], tokens: int, _: int) -> Run:
    tenant, _endpoint = ours.new_tenant(f"run-{next(TENANT_NUMBERS)}")
    # A tenant's first call starts its processes.
    hello = [{"role": "user", "content": "Hello"}]
    ask(
        tenant,
        1,
        hello,
        response_format={
            "type": "json_schema",
            "json_schema": {"name": "n", "schema": {"type": "integer"}},
        },
    )
    before, began_s = Counter(ours.server.worker_status()["counters"]), time.perf_counter()
    answers = work(partial(ask, tenant, tokens))
    seconds = time.perf_counter() - began_s
    return Run(seconds, answers, Counter(ours.server.worker_status()["counters"]) - before)


def joined(runs: tuple[Run, ...]) -> Run:
    seconds, answers, events = zip(*runs, strict=True)
    return Run(sum(seconds), [*itertools.chain(*answers)], sum(events, Counter()))


def speed(name: str, ours: list[Run], theirs: list[Run], **target: float) -> Row:
    events = joined(tuple(ours)).events
    drafted, kept = events["drafted_tokens"], events["accepted_tokens"]
    tokens = sum(answer.tokens for one in ours for answer in one.answers)
    notes = f"{number(drafted / tokens)} drafted and {number(kept / tokens)} kept for each token"
    speeds = (
        [sum(answer.tokens for answer in one.answers) / one.seconds for one in side]
        for side in (ours, theirs)
    )
    return compare(f"{name} (tokens/s)", *speeds, notes=notes, **target)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    inputs, measured = Inputs(options.work), {}
    with (
        servers.sublet(inputs, options.precision, SUBLET_SPECULATION="on") as ours,
        servers.sublet(inputs, options.precision, SUBLET_SPECULATION="off") as theirs,
    ):
        wait_until(lambda: ours.profile() and theirs.profile(), servers.PROFILE_TIMEOUT_S)
        for name, work in (GROUNDED | UNAIDED).items():
            sides = (partial(run, side, work, options.tokens) for side in (ours, theirs))
            measured[name] = report.alternate(options.repeats, *sides)
            target = {"at_least": LEAST_SPEED} if name in UNAIDED else {}
            yield speed(name, *measured[name], **target)
    sides = zip(*(measured[name] for name in GROUNDED), strict=True)
    together = (list(map(joined, zip(*side, strict=True))) for side in sides)
    yield speed("those four kinds of grounded work", *together, at_least=LEAST_GAIN)
    pairs = (pair for sides in measured.values() for pair in zip(*sides, strict=True))
    yield none("runs whose answers differ", sum(a.answers != b.answers for a, b in pairs))


def main() -> None:
    parser = report.parser(__doc__, repeats=3)
    parser.add_argument("--precision", default="exact", help="of the backbone")
    parser.add_argument("--tokens", type=int, default=128, help="the most in an answer")
    report.run(rows, parser.parse_args())


if __name__ == "__main__":
    main()
