import pytest

from tests.support.chats import ADDED, CONTROLS, Model
from tests.support.tokenizers import train
from tests.support.tools import TEMPLATES


@pytest.fixture(scope="package")
def families(tmp_path_factory):
    from tokenizers import AddedToken
    from transformers import PreTrainedTokenizerFast

    made = {}
    for family, template in TEMPLATES.items():
        tokenizer = train("metaspace" if family == "mistral" else "byte-level")
        tokenizer.add_special_tokens(CONTROLS)
        tokenizer.add_special_tokens(["<|channel>", "<channel|>"] if family == "gemma" else [])
        added = [*ADDED, "</think>"] if family in ("hermes", "qwen-xml") else []
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added])
        folder = tmp_path_factory.mktemp(family)
        PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, eos_token="</s>", chat_template=template
        ).save_pretrained(folder)
        made[family] = Model(folder, folder / "store")
    return made
