"""From text to tokens, by a tokenizer in a confined process."""

import itertools
from collections import defaultdict
from collections.abc import Collection
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from sublet.errors import InvalidInput
from sublet.loader.packed import PackedFile
from sublet.sandbox.confined import Confined, Failed
from sublet.text.detokenizer import TokenizerIndex, Vocabulary

# A tokenizer looks for control tokens first and normalises afterwards. So these noncharacters,
# which our normaliser removes, hide a control token's spelling and leave no trace in the tokens.
BREAK = "\ufdd0\ufdef"
# A longer text gets a process to itself, so that nobody else's waits for it.
SHARED_CHARS = 1 << 18


class Encoder:
    """Making one checks the file and starts to load the tokenizer, but does not wait for that."""

    def __init__(self, path: Path) -> None:
        file = self._file = PackedFile.open(path).verify()  # keeps it in the cache, for the child
        index, vocabulary = file.index(TokenizerIndex), Vocabulary(file)
        place = str(path), str(index.definition.offset_bytes), str(index.definition.length)
        self._new_process = partial(Confined, "sublet.text.tokenizer_process", *place, BREAK)
        self._process = self._new_process()
        self.adds_space = vocabulary.adds_space
        self.find_marker = cache(lambda marker: vocabulary.find(marker.encode()))
        self._controls: dict[str, list[str]] = defaultdict(list)  # by their first characters
        for token in np.flatnonzero(file.array(index.controls)).tolist():
            control = vocabulary.spelling(token).decode()
            self._controls[control[:2]].append(control)

    def plain(self, value: Any, markers: Collection[str] = ()) -> Any:
        """JSON data whose strings spell no control token for `encode`, and none of `markers`."""
        if isinstance(value, list):
            return [self.plain(item, markers) for item in value]
        if isinstance(value, dict):
            return {self.plain(k, markers): self.plain(v, markers) for k, v in value.items()}
        if isinstance(value, str):
            likely = (controls for start, controls in self._controls.items() if start in value)
            for control in itertools.chain(markers, *likely):
                if control in value:
                    value = value.replace(control, BREAK.join(control) + BREAK)
        return value

    def encode(self, text: str, max_tokens: int, *, framed: bool) -> list[int] | None:
        """None for too many tokens. `framed` adds the tokenizer's own, such as a start token."""
        return self.encode_all([text], max_tokens, framed=framed)[0]

    def encode_all(
        self, texts: list[str], max_tokens: int, *, framed: bool
    ) -> list[list[int] | None]:
        process = self._process if sum(map(len, texts)) <= SHARED_CHARS else self._new_process()
        try:
            tokens: list[list[int] | None] = process.ask(texts, framed, max_tokens)
        except Failed as cause:
            raise InvalidInput(f"The model's tokenizer failed on this text: {cause}.") from None
        return tokens
