"""A tenant whose requests are at the corners of the documented limits, on every route that it has.

    neighbour = Neighbour(tenant, "tiny", save_models(folder))
    neighbour.deploy()
    for corner in draw(seed=0, more=10):
        corner(neighbour)

Each corner says how it must be answered, and raises `Unexpected` otherwise. A limit holds alone
easily, so the corners multiply them: choices by prompts by tokens by the length of a token.
"""

import functools
import json
import random
import re
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np

from sublet import limits
from testbed import batches, classifiers, graphs, models
from testbed.server import Tenant, wait_until

CHAT, COMPLETIONS = batches.CHAT, batches.COMPLETIONS
RESPONSES, EMBEDDINGS = "/v1/responses", "/v1/embeddings"
TOKENIZE, DETOKENIZE = "/v1/tokenize", "/v1/detokenize"
MESSAGES = "/v1/messages"
CLASSIFY, RERANK, SCORE = "/v1/classify", "/v1/rerank", "/v1/score"
FINISHED, VECTOR = b'"finish_reason":"', b'"embedding":'
GRAPH_FILES = ("model.onnx", "tokenizer.json", "config.json")
POLL_S = 0.1
MAX_GATEWAY_MIB, MAX_GATEWAY_CPU_S = 400, 2  # to which one call may take it
TAIL_BYTES = 64 * limits.KIB  # of a reply, which is not kept whole

# The tenant's own model has tokens that are as long as they may be. JSON writes the second kind six
# times as long again, and the third keeps the reader of tool calls busy.
WORDS = [f"{number:04}".rjust(limits.MAX_TOKEN_BYTES, "w") for number in range(8)]
ESCAPED = [f"{number:04}".rjust(limits.MAX_TOKEN_BYTES, "\1") for number in range(700)]
TRICKY = [" " * limits.MAX_TOKEN_BYTES, '<tool_call>{"name": "f0"}' * 160]
TRICKY.append('<tool_call>{"name": "f0", "arguments": {"a": ' + "[]" * 2000)
LONG_TOKENS = [*WORDS, *ESCAPED, *TRICKY]
IDS = {text: id for id, text in enumerate(LONG_TOKENS, models.VOCAB_SIZE)}
# It leaves most of a request out, so that a large one fits in the context.
TEMPLATE = "{# tools, <tool_call> #}{% for m in messages %}{{ m.content }}{% endfor %}"
METADATA = {
    f"{number:0{limits.MAX_METADATA_KEY_CHARS}}": "😀" * limits.MAX_METADATA_VALUE_CHARS
    for number in range(limits.MAX_METADATA_PAIRS)
}

Choose = Callable[..., object]  # takes the options, of which the last is the most extreme
CORNERS: list[Callable[["Neighbour", Choose], None]] = []


class Unexpected(Exception):
    pass


class Neighbour:
    def __init__(self, tenant: Tenant, backbone: str, folder: Path) -> None:
        self.tenant, self.backbone, self.folder = tenant, backbone, folder
        self.routes: set[tuple[str, str]] = set()  # that answered as they should

    def deploy(self) -> None:
        self.tenant.deploy(self.folder / "long", "long", compression="none")
        for name in ("wide", "narrow"):
            self.tenant.deploy(self.folder / name, name, pooling="mean")
        for name in ("classes", "ranker"):
            self.tenant.deploy(self.folder / name, name)

    def send(self, method, route, body=None, *, status=200, having=(b"", 0), path=(), **options):
        """The reply's end and its id. `having` is a marker, and how often the reply has it."""
        marker, wanted = having
        if body is not None:
            options["content"] = body if isinstance(body, bytes) else msgspec.json.encode(body)
        tail, count = b"", 0
        with self.tenant.http.stream(method, route.format(**dict(path)), **options) as response:
            for chunk in response.iter_bytes():
                if marker:
                    count += (tail[1 - len(marker) :] + chunk).count(marker)
                tail = (tail + chunk[-TAIL_BYTES:])[-TAIL_BYTES:]
        if (response.status_code, count) != (status, wanted):
            cause = f"{response.status_code} with {count} of {wanted} parts: {tail[-400:]!r}"
            raise Unexpected(f"{method} {route} gave {cause}")
        self.routes.add((method, route))
        return tail, response.headers["x-request-id"]

    def ask(self, method, route, body=None, **options) -> dict:
        """For a short reply."""
        return json.loads(self.send(method, route, body, **options)[0])

    def generate(self, route, body, prompts=1) -> None:
        usual = {"model": "long", "seed": 1, "ignore_eos": True, "max_tokens": 1}
        self.send("POST", route, usual | body, having=(FINISHED, prompts * body.get("n", 1)))

    def respond(self, body) -> str:
        """The request's id."""
        usual = {"model": "long", "seed": 1, "ignore_eos": True, "max_output_tokens": 1}
        having = b'"reason":"max_output_tokens"', 1
        return self.send("POST", RESPONSES, usual | body, having=having)[1]

    def upload(self, content) -> str:
        name = "😀" * limits.MAX_FILE_NAME_CHARS
        form = {"data": {"purpose": "batch"}, "files": {"file": (name, content)}}
        return self.ask("POST", "/v1/files", **form)["id"]

    def upload_zeros(self, size_bytes) -> str:
        """But for the last byte, which shows that a download is whole."""
        with tempfile.TemporaryFile() as file:
            file.seek(size_bytes - 1)
            file.write(b"!")
            file.seek(0)
            return self.upload(file)


def save_models(folder: Path) -> Path:
    from tokenizers import AddedToken, Tokenizer

    long = folder / "long"
    sizes = {"vocab_size": models.VOCAB_SIZE + len(LONG_TOKENS)}
    models.tiny_model(long, **sizes, max_position_embeddings=limits.DEFAULT_CONTEXT_TOKENS)
    models.save_tokenizer(long, template=TEMPLATE)
    tokenizer = Tokenizer.from_file(str(long / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in LONG_TOKENS])
    tokenizer.save(str(long / "tokenizer.json"))
    _save_graph(folder / "wide", limits.MAX_EMBEDDING_DIMENSIONS)
    _save_graph(folder / "narrow", 4)
    classifiers.tiny_encoder(folder / "ranker", num_labels=1)
    classifiers.tiny_decoder(folder / "classes", long, num_labels=limits.MAX_EMBEDDING_DIMENSIONS)
    return folder


def draw(seed: int, more: int = 0) -> list[functools.partial]:
    """Every corner at its most extreme, and `more` with drawn choices, in a drawn order."""
    rng = random.Random(seed)
    drawn = [functools.partial(each, choose=lambda *options: options[-1]) for each in CORNERS]
    for each in rng.choices(CORNERS, k=more):
        own = random.Random(rng.random())
        drawn.append(functools.partial(each, choose=lambda *options, own=own: own.choice(options)))
    rng.shuffle(drawn)
    return drawn


def peak_mib(pid: int) -> float:
    """The most resident memory that a process has had since it was last asked. Linux only."""
    status = Path(f"/proc/{pid}/status").read_text()
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / limits.KIB


def corner(function):
    CORNERS.append(function)
    return function


@corner
def a_large_schema_for_each_choice(neighbour, choose):
    letters = "я" * (limits.MAX_SCHEMA_BYTES // 2 - 100)
    schema = {"type": "object", choose("description", "x-note"): letters}
    body = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    body |= {"model": choose("long", neighbour.backbone), "messages": [_said("Hi")]}
    neighbour.generate(CHAT, body | _choices(choose))


@corner
def the_most_messages(neighbour, choose):
    messages = [_said(choose("a", WORDS[0]))] * 2000 + [_said("")] * (limits.MAX_MESSAGES - 2000)
    neighbour.generate(CHAT, {"messages": messages, "n": choose(1, 4)})


@corner
def the_most_tools(neighbour, choose):
    tools = [{"type": "function", "function": function} for function in _functions()]
    body = {"tools": tools, "tool_choice": choose("auto", "required"), "messages": [_said("Hi")]}
    neighbour.generate(CHAT, body | _choices(choose))


@corner
def the_most_results_of_one_call(neighbour, choose):
    function = {"name": "f" * choose(1, 4 * limits.MIB), "arguments": "[" * limits.MIB}
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}
    results = [{"role": "tool", "tool_call_id": "a", "content": ""}] * (limits.MAX_MESSAGES - 1)
    body = {"model": neighbour.backbone, "messages": [call, *results]}
    neighbour.send("POST", CHAT, body, status=400)


@corner
def the_most_blocks(neighbour, choose):
    tools = [
        {"name": each["name"], "description": each["description"], "input_schema": {}}
        for each in _functions()
    ]
    blocks = [{"type": "text", "text": ""}] * (limits.MAX_JSON_NODES // 4)
    token = choose(WORDS[0], ESCAPED[0], *TRICKY)
    body = {"model": "long", "messages": [_said([*blocks, {"type": "text", "text": "Hi"}])]}
    body |= {"tools": tools, "logit_bias": {IDS[token]: 100}, "max_tokens": 500}
    neighbour.send("POST", f"{MESSAGES}/count_tokens", body)
    body["stream"] = choose(True, False)
    neighbour.send("POST", MESSAGES, body, having=(b'"stop_reason":"max_tokens"', 1))
    call = {"type": "tool_use", "id": "a", "name": "f" * limits.MIB, "input": {}}
    results = [{"type": "tool_result", "tool_use_id": "a"}] * choose(2000, len(blocks))
    messages = [_said("Hi"), {"role": "assistant", "content": [call]}, _said(results)]
    body = {"model": neighbour.backbone, "messages": messages, "max_tokens": (1 << 31) - 1}
    neighbour.send("POST", MESSAGES, body, status=400)


@corner
def the_densest_json(neighbour, choose):
    deepest = functools.reduce(lambda inner, _: [inner], range(limits.MAX_JSON_DEPTH - 3), [])
    values = [choose(0, 1.5, "😀😀")] * (limits.MAX_JSON_VALUES - limits.MAX_JSON_NODES)
    dense = {"deep": deepest, "values": values, "nodes": [{}] * (limits.MAX_JSON_NODES - 100)}
    place = choose("metadata", "chat_template_kwargs")
    neighbour.generate(CHAT, {"messages": [_said("Hi")], place: dense})


@corner
def the_most_logprobs(neighbour, choose):
    n, top = choose(64, limits.MAX_CHOICES), limits.MAX_TOP_LOGPROBS
    body = {"n": n, "max_tokens": limits.MAX_LOGPROB_ENTRIES // (n * (top + 1))}
    route, own = choose(
        (COMPLETIONS, {"prompt": "Hi", "logprobs": top}),
        (CHAT, {"messages": [_said("Hi")], "logprobs": True, "top_logprobs": top}),
    )
    body["logit_bias"] = {IDS[choose(WORDS[0], ESCAPED[0])]: 100}
    neighbour.generate(route, body | own | {"stream": choose(True, False)})


@corner
def the_most_scores_of_a_prompt(neighbour, choose):
    n, top = choose(limits.MAX_CHOICES, 4), limits.MAX_TOP_LOGPROBS
    prompt = [IDS[WORDS[0]]] * (limits.MAX_LOGPROB_ENTRIES // (n * (top + 1)))
    prompt[60:] = [5] * (len(prompt) - 60)  # so that the echo is within its limit
    body = {"prompt": prompt, "echo": True, "logprobs": top, "n": n, "max_tokens": 0}
    neighbour.generate(COMPLETIONS, body | {"stream": choose(True, False)})


@corner
def the_longest_answers(neighbour, choose):
    token = choose(WORDS[0], *TRICKY, ESCAPED[0])
    body = {"messages": [_said("Hi")], "logit_bias": {IDS[token]: 100}, "max_tokens": 500}
    body |= {"tools": [{"type": "function", "function": {"name": "f0"}}]}
    body |= {"n": choose(1, limits.MAX_CHOICES), "stream": choose(True, False)}
    neighbour.generate(CHAT, body)


@corner
def the_longest_echo(neighbour, choose):
    def body(tokens):
        prompt = choose([IDS[WORDS[0]]] * tokens, WORDS[0] * tokens)
        return {"prompt": prompt, "echo": True, "n": limits.MAX_CHOICES}

    longest = {"max_tokens": 30, "logit_bias": {IDS[ESCAPED[0]]: 100}}
    answers = choose({}, longest | {"logprobs": limits.MAX_TOP_LOGPROBS})
    neighbour.generate(COMPLETIONS, body(63) | answers | {"stream": choose(True, False)})
    neighbour.send("POST", COMPLETIONS, body(750) | {"model": "long"}, status=400)


@corner
def the_most_restrictions(neighbour, choose):
    words = [f"{'~' * (limits.MAX_BAD_WORD_TOKENS - 5)}{n}" for n in range(limits.MAX_BAD_WORDS)]
    body = {"prompt": "Hi", "bad_words": words, "max_tokens": 8, "min_tokens": 8}
    body["allowed_token_ids"] = [*range(models.VOCAB_SIZE)] * choose(1, 1000)
    body["stop_token_ids"] = [*range(limits.MAX_STOP_TOKENS)]
    neighbour.generate(COMPLETIONS, body | _choices(choose))


@corner
def the_hardest_grammars(neighbour, choose):
    options = [f"{number} of many".ljust(20, "!") for number in range(limits.MAX_CHOICE_OPTIONS)]
    rules = "\n".join(f'r{n} ::= "(" r{n} ")" | r{(n + 1) % 200} | "{n}"' for n in range(200))
    form = choose(
        {"regex": "[ab]*a[ab]{200}"}, {"grammar": f"root ::= r0\n{rules}"}, {"choice": options}
    )
    body = {"prompt": "Hi", "structured_outputs": form}
    neighbour.generate(COMPLETIONS, body | _choices(choose))
    form = choose(
        {"regex": "a" * limits.MAX_SCHEMA_BYTES}, {"grammar": "root ::= " + "(" * 100_000}
    )
    neighbour.send(
        "POST", COMPLETIONS, body | {"model": "long", "structured_outputs": form}, status=400
    )


@corner
def the_most_ids_and_ranks(neighbour, choose):
    n, top = choose(4, limits.MAX_CHOICES), limits.MAX_TOP_LOGPROBS
    prompt = [IDS[ESCAPED[0]]] * min(500, limits.MAX_LOGPROB_ENTRIES // (n * (top + 1)) - 1)
    body = {"prompt": prompt, "prompt_logprobs": top, "return_token_ids": True, "n": n}
    neighbour.generate(COMPLETIONS, body | {"stream": choose(True, False)})


@corner
def the_most_tokens_without_a_call(neighbour, choose):
    text = choose(WORDS[0] * 100, "~" * limits.MAX_PROMPT_TOKENS)
    body = choose({"messages": [_said(text)]}, {"prompt": text})
    neighbour.send("POST", TOKENIZE, body | {"model": "long", "return_token_strs": True})
    tokens = choose([IDS[ESCAPED[0]]] * 2000, [70] * (limits.MAX_JSON_VALUES - 9))
    neighbour.send("POST", DETOKENIZE, {"model": "long", "tokens": tokens})
    tokens = [IDS[ESCAPED[0]]] * (limits.MAX_JSON_VALUES - 9)
    neighbour.send("POST", DETOKENIZE, {"model": "long", "tokens": tokens}, status=400)


@corner
def the_most_prompts(neighbour, choose):
    tokens = choose(1, 200)
    prompts = [[5 + number] * tokens for number in range(limits.MAX_PROMPTS)]
    body = {"model": choose("long", neighbour.backbone), "prompt": prompts, "echo": True}
    neighbour.generate(COMPLETIONS, body, len(prompts))
    prompts = [[5] * (limits.MAX_JSON_VALUES // limits.MAX_PROMPTS - 1)] * limits.MAX_PROMPTS
    body |= {"prompt": prompts, "max_tokens": limits.DEFAULT_CONTEXT_TOKENS}
    neighbour.send("POST", COMPLETIONS, body, status=400)


@corner
def the_most_vectors(neighbour, choose):
    body = {"model": "wide", "input": ["a"] * limits.MAX_EMBEDDING_INPUTS}
    body |= {"dimensions": choose(1, limits.MAX_EMBEDDING_DIMENSIONS)}
    body |= {"encoding_format": choose("base64", "float")}
    neighbour.send("POST", EMBEDDINGS, body, having=(VECTOR, limits.MAX_EMBEDDING_INPUTS))


@corner
def the_most_tokens_to_embed(neighbour, choose):
    inputs = choose(40, limits.MAX_EMBEDDING_INPUTS)
    text = "a " * (limits.MAX_EMBEDDING_TOKENS // inputs - 2)
    body = {"model": "narrow", "input": [text] * inputs}
    neighbour.send("POST", EMBEDDINGS, body, having=(VECTOR, inputs))


@corner
def the_most_classes(neighbour, choose):
    inputs = choose(1, 200)  # each is a request of its own, in the steps of others' chats
    body = {"model": "classes", "input": ["a"] * inputs}
    neighbour.send("POST", CLASSIFY, body, having=(b'"probs":', inputs))


@corner
def the_most_pairs(neighbour, choose):
    count = limits.MAX_EMBEDDING_INPUTS
    query, text = choose(("a", "b " * 1500), ("a " * 500_000, "b"))
    body = {"model": "ranker", "documents": [text] * choose(count, count // 4)}
    body["truncate_prompt_tokens"] = 8
    having = b'"relevance_score":', len(body["documents"])
    neighbour.send("POST", RERANK, body | {"query": query}, having=having)
    body |= {"model": "narrow", "queries": ["a"] * count, "documents": ["b"] * count}
    neighbour.send("POST", SCORE, body, having=(b'"score":', count))


@corner
def the_largest_stored_conversation(neighbour, choose):
    thought = {"type": "reasoning", "content": "😀" + ESCAPED[0] * choose(1, 220)}
    body = {"instructions": WORDS[0] * choose(1, 200), "input": [thought, _said("Hi")]}
    body |= {"tools": [function | {"type": "function"} for function in _functions()]}
    body |= {"metadata": METADATA, "logit_bias": {IDS[WORDS[2]]: 100}}
    body["stream"] = choose(False, True)
    id = "resp_" + neighbour.respond(body)
    neighbour.respond(body | {"previous_response_id": id})
    for method in ("GET", "DELETE"):
        neighbour.send(method, "/v1/responses/{id}", path={"id": id})


@corner
def the_most_references(neighbour, choose):
    for token, tokens, is_served in ((70, 1, True), (IDS[WORDS[0]], choose(2, 900), False)):
        body = {"input": "Hi", "logit_bias": {token: 100}, "max_output_tokens": tokens}
        stored = neighbour.tenant.get(f"{RESPONSES}/resp_{neighbour.respond(body)}")
        references = [{"type": "item_reference", "id": stored["output"][0]["id"]}]
        references *= limits.MAX_MESSAGES
        if is_served:
            neighbour.respond({"input": references})
        else:
            neighbour.send("POST", RESPONSES, {"model": "long", "input": references}, status=400)


@corner
def bodies_past_the_limits(neighbour, choose):
    route = choose("/v1/keys", "/v1/batches", CHAT)
    neighbour.send("POST", route, b" " * (limits.MAX_BODY_BYTES + 1), status=413)
    neighbour.send("POST", route, b"[" + b"0," * limits.MAX_JSON_VALUES + b"0]", status=413)
    neighbour.send("POST", route, b'{"a":' + b"[" * (limits.MAX_JSON_NODES - 2), status=400)
    neighbour.send("POST", route, b'{"a":' + b"9" * (limits.MAX_BODY_BYTES - 9), status=400)
    text = "a " * (limits.MAX_BODY_BYTES // 2 - 100)
    body = {"model": neighbour.backbone, "messages": [_said(text)]}
    neighbour.send("POST", CHAT, body, status=400)


@corner
def the_largest_file(neighbour, choose):
    path = {"id": neighbour.upload_zeros(choose(2, limits.MAX_FILE_BYTES))}
    neighbour.send("GET", "/v1/files/{id}", path=path)
    neighbour.send("GET", "/v1/files", params={"limit": limits.MAX_FILES})
    neighbour.send("GET", "/v1/files/{id}/content", path=path, having=(b"\0!", 1))
    neighbour.send("DELETE", "/v1/files/{id}", path=path)


@corner
def a_batch_of_the_largest_results(neighbour, choose):
    body = {"model": "long", "prompt": [IDS[WORDS[0]]] * 4, "echo": True, "max_tokens": 1}
    lines = [body | {"n": choose(1, 16)}] * choose(1, 100)
    lines.append(body | {"prompt": [IDS[WORDS[0]]] * 40, "n": limits.MAX_CHOICES})
    batch = _batch(neighbour, lines, lambda batch: False)
    path, having = {"id": batch["output_file_id"]}, (b'"status_code":200', len(lines))
    neighbour.send("GET", "/v1/files/{id}/content", path=path, having=having)
    neighbour.send("DELETE", "/v1/files/{id}", path=path)


@corner
def the_longest_batch(neighbour, choose):
    body = {"model": choose("long", neighbour.backbone), "prompt": "Hi", "max_tokens": 1}
    lines = [body] * choose(5000, limits.MAX_BATCH_LINES)
    batch = _batch(neighbour, lines, lambda batch: batch["request_counts"]["completed"])
    if batch["status"] != "cancelled" or batch["request_counts"]["total"] != len(lines):
        raise Unexpected(f"A batch of {len(lines)} lines ended as {batch}")
    neighbour.send("GET", "/v1/batches", params={"limit": 100})


@corner
def a_functions_life(neighbour, choose):
    path = {"name": uuid.uuid4().hex.rjust(limits.MAX_NAME_CHARS, "f")}
    folder = neighbour.folder / choose("narrow", "wide")
    files = [("file", (name, (folder / name).read_bytes())) for name in GRAPH_FILES]
    notes = choose(0, limits.MAX_UPLOAD_FILES - len(files) - 2)
    files += [("file", (f"{number}.txt", b"")) for number in range(notes)]
    for pooling in ("mean", "cls"):
        form = {"data": path | {"pooling": pooling}, "files": files}
        build = path | {"id": neighbour.ask("POST", "/v1/functions", status=202, **form)["id"]}
        look = functools.partial(
            neighbour.ask, "GET", "/v1/functions/{name}/builds/{id}", path=build
        )
        wait_until(lambda look=look: look()["status"] in ("ready", "failed"))
    neighbour.send("POST", "/v1/functions/{name}/builds/{id}/cancel", path=build, status=409)
    neighbour.send("GET", "/v1/builds", params={"limit": limits.MAX_PAGE_ITEMS})
    neighbour.send("POST", "/v1/functions/{name}/split", {"split": {1: 99, 2: 1}}, path=path)
    neighbour.send("GET", "/v1/functions/{name}/stats", params={"since": 0}, path=path)
    neighbour.send("POST", "/v1/functions/{name}/promote", {"version": 2}, path=path)
    neighbour.send("PATCH", "/v1/functions/{name}", {"keep_versions": 2}, path=path)
    neighbour.send("POST", "/v1/functions/{name}/rollback", {"version": 1}, path=path)
    neighbour.send("DELETE", "/v1/functions/{name}/versions/{version}", path=path | {"version": 2})
    neighbour.send("GET", "/v1/functions/{name}", path=path)
    neighbour.send("GET", "/v1/functions", params={"limit": limits.MAX_PAGE_ITEMS})
    neighbour.send("GET", "/v1/models")
    neighbour.send("GET", "/v1/models/{id}", path={"id": path["name"]})
    neighbour.send("GET", "/v1/prices/{model}", path={"model": path["name"]})
    neighbour.send("DELETE", "/v1/functions/{name}", path=path)


@corner
def a_keys_life(neighbour, choose):
    padding = b" " * choose(0, limits.MAX_BODY_BYTES - 200)
    body = msgspec.json.encode({"name": "k" * limits.MAX_NAME_CHARS}) + padding
    id = neighbour.ask("POST", "/v1/keys", body, status=201)["id"]
    path = {"id": id, "key_id": id}
    body = {"grace_s": limits.MAX_ROTATION_GRACE_S}
    neighbour.send("POST", "/v1/keys/{id}/rotate", body, path=path)
    body = {"amount": str(limits.MAX_BALANCE_USD)}
    neighbour.send("PUT", "/v1/budgets/{key_id}", body, path=path)
    neighbour.send("GET", "/v1/budgets", params={"limit": limits.MAX_PAGE_ITEMS})
    neighbour.send("DELETE", "/v1/budgets/{key_id}", path=path)
    neighbour.send("GET", "/v1/keys")
    neighbour.send("DELETE", "/v1/keys/{id}", path=path)


@corner
def the_longest_manifest(neighbour, choose):
    labels = {f"k{n}": "v" * limits.MAX_LABEL_CHARS for n in range(limits.MAX_LABELS)}
    table = {"kind": "function", "place": "p" * limits.MAX_FIELD_BYTES}
    table["fields"] = {"name": "f", "labels": labels}
    tables = [table] * choose(1, limits.MAX_PAGE_ITEMS)
    neighbour.send("POST", "/v1/manifests/check", {"tables": tables})


@corner
def the_longest_reports(neighbour, choose):
    path = {"request_id": neighbour.respond({"input": "Hi", "store": False})}
    neighbour.send("GET", "/v1/usage/{request_id}", path=path)
    neighbour.send("GET", "/v1/calls/{id}", path={"id": path["request_id"]})
    page, always = {"limit": limits.MAX_PAGE_ITEMS}, {"start": "0001-01-01", "end": "9999-12-31"}
    for route, query in {
        "/v1/usage": always | {"model": "m" * choose(1, limits.MAX_HEAD_BYTES // 2)},
        "/v1/usage/groups": always | page | {"group_by": "day,model,key,tier"},
        "/v1/usage/records": page,
        "/v1/calls": page | {"since": 0},
        "/v1/transfers": page,
        "/v1/prices": page,
        "/v1/audit": page,
        "/v1/invoices": page,
        "/v1/terms": {},
        "/v1/account": {},
    }.items():
        neighbour.send("GET", route, params=query)
    month = {"month": time.strftime("%Y-%m", time.gmtime())}  # which is not invoiced yet
    neighbour.send("GET", "/v1/invoices/{month}", path=month, status=404)


def _said(text):
    return {"role": "user", "content": text}


def _choices(choose):
    """Many choices, and all else that each of them needs."""
    return {
        "n": choose(2, limits.MAX_CHOICES),
        "stop": [f"{n:😀>{limits.MAX_STOP_CHARS}}" for n in range(limits.MAX_STOP_STRINGS)],
        "logit_bias": dict.fromkeys(range(models.VOCAB_SIZE), 0.1),
        "workflow": {"id": "w" * limits.MAX_WORKFLOW_ID_CHARS, "deadline_ms": limits.MAX_SLO_MS},
        "stream": choose(True, False),
    }


def _functions():
    description = "d" * (limits.MAX_SCHEMA_BYTES // limits.MAX_TOOLS - 200)
    parameters = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
    fields = {"description": description, "parameters": parameters}
    return [{"name": f"f{number}"} | fields for number in range(limits.MAX_TOOLS)]


def _batch(neighbour, lines, is_to_be_cancelled):
    """Once it has ended."""
    file = {"id": neighbour.upload(batches.jsonl(lines))}
    body = {"input_file_id": file["id"], "endpoint": COMPLETIONS, "completion_window": "24h"}
    path = {"id": neighbour.ask("POST", "/v1/batches", body | {"metadata": METADATA})["id"]}

    def has_ended():
        batch = neighbour.ask("GET", "/v1/batches/{id}", path=path)
        if batch["status"] == "in_progress" and is_to_be_cancelled(batch):
            neighbour.send("POST", "/v1/batches/{id}/cancel", path=path)
        time.sleep(POLL_S)
        return batch["status"] in batches.ENDINGS and batch

    batch = wait_until(has_ended)
    neighbour.send("DELETE", "/v1/files/{id}", path=file)
    return batch


def _save_graph(folder, dimensions):
    """A vector for each token from a table, which costs little however wide it is."""
    from onnx import numpy_helper, parser

    model = parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> table ({graphs.INPUTS}) => '
        f"(float[b, n, {dimensions}] last_hidden_state) "
        "{ last_hidden_state = Gather(table, input_ids) }"
    )
    table = np.random.default_rng(0).normal(size=(len(graphs.WORDS), dimensions))
    model.graph.initializer.append(numpy_helper.from_array(table.astype(np.float32), "table"))
    folder.mkdir(parents=True, exist_ok=True)
    graph, tokenizer, config = (folder / name for name in GRAPH_FILES)
    graph.write_bytes(model.SerializeToString())
    graphs.tokenizer().save(str(tokenizer))
    config.write_text(json.dumps({"max_position_embeddings": limits.MAX_EMBEDDING_CONTEXT_TOKENS}))
