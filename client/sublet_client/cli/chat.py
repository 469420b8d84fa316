"""`sublet chat`: a model's answers in the terminal, each with what it cost."""

import contextlib
import sys
import time
from typing import Annotated

import typer
from typer import Argument, Option

from sublet_client import limits
from sublet_client.cli import output
from sublet_client.cli.options import Json, TierName
from sublet_client.cli.output import Record
from sublet_client.errors import InvalidInput, SubletError, TooLarge
from sublet_client.rest import RestClient, as_tenant, given, item_path

CLEAR = "/clear"
INTERRUPTED = "interrupted"
INTERRUPTED_STATUS = 130  # as a shell reports SIGINT
RECORD_POLLS, RECORD_POLL_S = 20, 0.1
CHARGE_FIELDS = ("input_tokens", "cached_tokens", "output_tokens", "cost")


def chat(
    model: Annotated[str, Argument(help="A function, function@version, or a backbone.")],
    message: Annotated[str | None, Argument(help="Without one, a conversation begins.")] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    max_tokens: Annotated[int | None, Option(metavar="N", help="Of each answer.")] = None,
    temperature: Annotated[float | None, Option(help="0 takes the likeliest tokens.")] = None,
    seed: Annotated[int | None, Option(help="The same seed gives the same answer.")] = None,
    tier: Annotated[TierName | None, Option(help="The service tier.")] = None,
    as_json: Json = False,
) -> None:
    """Talk to a model, and see what each answer costs.

    Text that is piped in follows the message. The answer goes to standard output, and its figures
    to standard error.
    """
    server = as_tenant()
    fields = given(max_tokens=max_tokens, temperature=temperature, seed=seed, service_tier=tier)
    fields |= {"model": model, "stream": True, "stream_options": {"include_usage": True}}
    opening = [{"role": "system", "content": system}] if system else []
    is_terminal = sys.stdin.isatty()
    if is_terminal and message is None:
        _converse(server, fields, opening, as_json)
        return
    text = "\n\n".join(filter(None, [message, None if is_terminal else _read_pipe()]))
    if not text.strip():
        raise InvalidInput("There is no message. Give one, or write it to standard input.")
    answer = _ask(server, fields, [*opening, {"role": "user", "content": text}], as_json)
    if answer["finish_reason"] == INTERRUPTED:
        raise typer.Exit(INTERRUPTED_STATUS)


def _converse(server: RestClient, fields: Record, opening: list[Record], as_json: bool) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (importing it gives `input` editing keys and a history)

    output.note(f"Ctrl-C stops an answer, {CLEAR} forgets what was said, and Ctrl-D leaves.")
    history = opening
    while True:
        try:
            text = _read_line()
            if text.strip() == CLEAR:
                history = opening
            elif text.strip():
                asked = [*history, {"role": "user", "content": text}]
                if said := _ask(server, fields, asked, as_json)["content"]:
                    history = [*asked, {"role": "assistant", "content": said}]
        except SubletError as error:
            output.error(error.message)
        except KeyboardInterrupt:
            output.note("")
        except EOFError:
            output.note("")
            return


def _read_line() -> str:
    if sys.stdout.isatty():
        return input("> ")
    print("> ", end="", file=sys.stderr, flush=True)  # `input` would put it among the answers
    return input()


def _read_pipe() -> str:
    data = sys.stdin.buffer.read(limits.MAX_BODY_BYTES + 1)
    if len(data) > limits.MAX_BODY_BYTES:
        raise TooLarge(f"A message may have {limits.MAX_BODY_BYTES // limits.MIB} MiB at most.")
    try:
        return data.decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        raise InvalidInput("Standard input is not text in UTF-8.") from None


def _ask(server: RestClient, fields: Record, messages: list[Record], as_json: bool) -> Record:
    """Show one answer as it comes, and then its figures."""
    answer: Record = {"model": fields["model"], "content": "", "reasoning_content": ""}
    answer |= dict.fromkeys(("finish_reason", "request_id", "ttft_ms", *CHARGE_FIELDS))
    started = time.monotonic()
    try:
        with server.stream("/v1/chat/completions", fields | {"messages": messages}) as (id, chunks):
            answer["request_id"] = id
            for chunk in chunks:
                thought, said = _take(chunk, answer)
                if (thought or said) and answer["ttft_ms"] is None:
                    answer["ttft_ms"] = round(1000 * (time.monotonic() - started), 1)
                if not as_json:
                    print(output.prose(thought), end="", file=sys.stderr, flush=True)
                    print(output.prose(said), end="", flush=True)
    except KeyboardInterrupt:
        answer["finish_reason"] = INTERRUPTED
    finally:
        if not as_json and (answer["content"] or answer["reasoning_content"]):
            print(flush=True)
    if answer["request_id"]:
        answer |= _charge(server, answer["request_id"])
    if as_json:
        output.result(answer, as_json)
    else:
        output.note(_figures(answer))
    return answer


def _take(chunk: Record, answer: Record) -> tuple[str, str]:
    """Add a chunk to the answer. Gives its new reasoning and its new text."""
    if usage := chunk.get("usage"):
        answer["input_tokens"] = usage["prompt_tokens"]
        answer["cached_tokens"] = usage["prompt_tokens_details"]["cached_tokens"]
        answer["output_tokens"] = usage["completion_tokens"]
    if not chunk["choices"]:
        return "", ""
    [choice] = chunk["choices"]
    thought, said = (choice["delta"].get(name) or "" for name in ("reasoning_content", "content"))
    answer["reasoning_content"] += thought
    answer["content"] += said
    answer["finish_reason"] = choice["finish_reason"]
    return thought, said


def _charge(server: RestClient, request_id: str) -> Record:
    """Nothing for a key without the scope `billing`. A stopped call is charged a moment later."""
    for _ in range(RECORD_POLLS):
        try:
            record = server.get(item_path("/v1/usage", request_id))
        except SubletError as error:
            if error.code != "not_settled":
                break
            time.sleep(RECORD_POLL_S)
        else:
            return {field: record[field] for field in CHARGE_FIELDS}
    return {}


def _figures(answer: Record) -> str:
    endings = {INTERRUPTED: "stopped", "length": "cut at the token limit"}
    parts = [
        endings.get(answer["finish_reason"]),
        answer["ttft_ms"] and f"first token after {answer['ttft_ms']:.0f} ms",
        answer["input_tokens"] and "{input_tokens} tokens in, {output_tokens} out".format(**answer),
        f"{answer['cost']} USD" if answer["cost"] else "cost unknown",
    ]
    return f"[{'; '.join(filter(None, parts))}]"
