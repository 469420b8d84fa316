"""The usual way to serve a function: its own process, with transformers and PEFT.

Takes a backbone folder, a dtype and an adapter folder. For each line [prompt, output tokens] on
standard input, it decodes greedily and writes each token on a line of its own.
"""

import json
import sys

import torch
import transformers
from peft import PeftModel


class TokenPrinter:
    def put(self, tokens: torch.Tensor) -> None:
        if tokens.ndim == 1:  # the prompt comes first, as a batch
            print(int(tokens), flush=True)

    def end(self) -> None:
        pass


def main(backbone: str, dtype: str, adapter: str) -> None:
    transformers.logging.disable_progress_bar()
    base = transformers.AutoModelForCausalLM.from_pretrained(backbone, dtype=dtype)
    model = PeftModel.from_pretrained(base, adapter).eval()
    for line in sys.stdin:
        tokens, output_tokens = json.loads(line)
        model.generate(
            torch.tensor([tokens]),
            attention_mask=torch.ones(1, len(tokens), dtype=torch.long),
            min_new_tokens=output_tokens,
            max_new_tokens=output_tokens,
            do_sample=False,
            streamer=TokenPrinter(),
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
