"""Small tokenizers of each style, and a packed tokenizer as serving uses it."""

import json

from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from sublet.loader.packed import PackedFile
from sublet.store.artifacts import FolderArtifacts
from sublet.text.config_build import pack_text
from sublet.text.detokenizer import Detokenizer, Vocabulary
from sublet.text.encoder import Encoder
from testbed.models import CORPUS

STYLES = ["byte-level", "metaspace", "prepend"]
CONTROLS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<|im_start|>", "<|im_end|>"]


def train(style) -> Tokenizer:
    """`metaspace` is how Mistral's is written, and `prepend` how Llama 2's is."""
    tokenizer = Tokenizer(models.BPE())
    alphabet = []
    if style == "byte-level":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(
        vocab_size=350, special_tokens=CONTROLS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    if style != "byte-level":
        tokenizer = _with_byte_fallback(tokenizer)
    if style == "prepend":
        tokenizer.pre_tokenizer = None
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_tokens(["<think>", "two wörds"])
    return tokenizer


def _with_byte_fallback(tokenizer):
    definition = json.loads(tokenizer.to_str())
    vocab = definition["model"]["vocab"]
    vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    definition["model"]["byte_fallback"] = True
    tokenizer = Tokenizer.from_str(json.dumps(definition))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


class Packed:
    def __init__(self, folder, store, vocab_size=100_000, inherited=None):
        artifacts = FolderArtifacts(store)
        self.text = pack_text(folder, artifacts, vocab_size, inherited)
        self.path = artifacts.path(self.text.tokenizer)
        self.vocabulary = Vocabulary(PackedFile.open(self.path))

    def encoder(self):
        return Encoder(self.path)

    def pieces(self, tokens, stop=(), continues_text=False):
        detokenizer = Detokenizer(self.vocabulary, list(stop), continues_text)
        return [*map(detokenizer.push, tokens), detokenizer.flush()]
