"""A tokenizer with a template, as Sublet and as transformers use it, and chats with tools."""

import numpy as np

from sublet.api.openai.tools import tool_call
from sublet.loader.packed import PackedFile
from sublet.text.chat import Tool
from sublet.text.detokenizer import Detokenizer
from sublet.text.grammar_process import Matcher
from sublet.text.parser import Parser
from sublet.worker.grammar.masks import places
from tests.support.tokenizers import Packed
from tests.support.tools import CLOCK, TOOLS, WEATHER

CONTROLS = ["<|tool_call|>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
ADDED = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]  # as in Qwen's
CONTROLS += ["<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>", "<tool_response|>"]
CONTROLS += ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|constrain|>"]
CONTROLS += ["<|tool_call_start|>", "<|tool_call_end|>"]
ASKED = [{"role": "user", "content": "Is it warm in Nîmes?"}]
OFFERED = [Tool(WEATHER), Tool(CLOCK)]


class Model:
    def __init__(self, folder, store):
        from transformers import AutoTokenizer

        self.reference = AutoTokenizer.from_pretrained(folder)
        self.packed = Packed(folder, store)
        self.encoder = self.packed.encoder()

    def render(self, chat):
        return self.encoder.encode_chat(chat, self.packed.text, 1 << 20)

    def tokens(self, chat):
        return self.render(chat)[0]

    def expected(self, messages, **variables):
        asked = {"tools": TOOLS, "add_generation_prompt": True} | variables
        return self.reference.apply_chat_template(messages, **asked)["input_ids"]

    def matcher(self, layout):
        path, ends = self.packed.path, self.packed.text.end_tokens
        return Matcher(layout.grammar, ends, str(path), *places(PackedFile.open(path)))

    def allows(self, chat, text):
        matcher = self.matcher(self.render(chat)[1])
        mask, _ = matcher.advance(self.encoder.encode(text, 1000, framed=False))
        return mask is not None and self.packed.text.end_tokens[0] in allowed(mask)

    def ramble(self, chat, rng, signs=""):
        """The parts of an answer of random allowed tokens, often markers, `signs` and the end."""
        layout, ends = self.render(chat)[1], self.packed.text.end_tokens
        matcher, parser, last = self.matcher(layout), Parser(layout), []
        text = Detokenizer(
            self.packed.vocabulary, [], False, {*layout.tokens.values()}.__contains__
        )
        favourites = {
            *ends,
            *layout.tokens.values(),
            *map(self.reference.convert_tokens_to_ids, signs),
        }
        parts = {"reasoning": "", "text": "", "calls": []}
        while not last or last[0] not in ends:
            tokens = allowed(matcher.advance(last)[0])
            liked = sorted(favourites & {*tokens})
            last = [rng.choice(liked if liked and rng.random() < 0.4 else tokens)]
            for kind, piece in parser.feed(text.push(last[0]), "stop" if last[0] in ends else None):
                if kind == "call":
                    parts["calls"].append([piece, ""])
                elif kind == "arguments":
                    parts["calls"][-1][1] += piece
                else:
                    parts[kind] += piece
        return parts


def allowed(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


def history(*arguments, result="31 °C"):
    calls = [tool_call(f"call{n:05}", "weather", one) for n, one in enumerate(arguments)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": result} for call in calls]
    return [*ASKED, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
