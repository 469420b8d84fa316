"""An encoder's tokenizer: its tokenizer.json, or the vocab.txt that BERT's were saved as."""

from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from sublet import limits
from sublet.errors import InvalidInput
from sublet.loader import files
from sublet.text import config_build, tokenizer_build
from sublet.text.tokenizer_settings import Settings, apply_settings
from sublet_client.folders import TOKENIZER, TOKENIZER_CONFIG, WORD_PIECES, quoted

WORD_PIECE_CLASSES = ("BertTokenizer", "DistilBertTokenizer")
BERT_TOKENS = {
    f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")
}


def read(folder: Path, lowercases: bool) -> Tokenizer:
    if (path := folder / TOKENIZER).exists():
        tokenizer = tokenizer_build.parse(files.read_json(path, limits.MAX_TOKENIZER_BYTES))
    else:
        tokenizer = _word_piece(folder)
    apply_settings(tokenizer, folder)
    tokenizer.decoder = decoders.ByteLevel()  # nothing is ever decoded, so any sort will do
    if lowercases:
        own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    return tokenizer


def _word_piece(folder: Path) -> Tokenizer:
    path = folder / WORD_PIECES
    kind = files.read_optional(folder / TOKENIZER_CONFIG, Settings, {}).tokenizer_class
    if not path.exists() or (kind and kind.removesuffix("Fast") not in WORD_PIECE_CLASSES):
        raise InvalidInput(
            f"The folder has no {TOKENIZER}. "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder) writes one."
        )
    if path.stat().st_size > limits.MAX_TOKENIZER_BYTES:
        raise InvalidInput(f"{path.name} is over {limits.MAX_TOKENIZER_BYTES:,} bytes.")
    try:
        lines = path.read_text("utf-8-sig").removesuffix("\n").split("\n")
    except UnicodeDecodeError:
        raise InvalidInput(f"{path.name} is not Unicode. Save it as UTF-8.") from None
    words = {word.rstrip(" \t"): id for id, word in enumerate(lines)}
    roles = BERT_TOKENS | config_build.special_tokens(folder)
    unknown, first, last = (roles[f"{role}_token"] for role in ("unk", "cls", "sep"))
    if missing := [token for token in (unknown, first, last) if token not in words]:
        raise InvalidInput(f"{path.name} has no line with only {quoted(missing)}.")
    tokenizer = Tokenizer(models.WordPiece(words, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing((last, words[last]), (first, words[first]))
    config_build.add_listed_tokens(folder, tokenizer, set(roles.values()))
    return tokenizer
