"""Which tokenizers and renderers a gateway keeps loaded."""

import asyncio
import shutil
import threading

import pytest
from msgspec.structs import replace
from transformers import AutoTokenizer

from sublet import limits
from sublet.errors import InvalidInput
from sublet.platform.calls import prompts as prompts_module
from sublet.platform.calls.prompts import Prompts
from sublet.store.artifacts import FolderArtifacts
from sublet.text.chat import Chat
from sublet.text.config_build import pack_text
from testbed import models
from testbed.server import wait_until
from tests.support.control import acme, plane, two_adapters

__all__ = ["acme", "plane", "two_adapters"]  # fixtures


def test_copies_that_trainers_save_of_a_real_tokenizer_are_one_artifact(smol_instruct, tmp_path):
    artifacts = FolderArtifacts(tmp_path / "artifacts")
    backbone = pack_text(smol_instruct, artifacts, 49152, None)
    AutoTokenizer.from_pretrained(smol_instruct).save_pretrained(tmp_path / "plain")
    used = AutoTokenizer.from_pretrained(tmp_path / "plain", padding_side="left")
    used.pad_token, used.chat_template = "<|endoftext|>", models.CHATML
    used(["a batch", "of texts to pad"], padding=True, truncation=True, max_length=8)
    used.save_pretrained(tmp_path / "used")
    plain, trained = (
        pack_text(tmp_path / n, artifacts, 49152, backbone) for n in ("plain", "used")
    )
    assert plain.tokenizer == trained.tokenizer


def test_functions_share_a_tokenizer_that_is_loaded_before_their_first_call(
    plane, acme, two_adapters, tmp_path
):
    for name, adapter in zip("ab", two_adapters, strict=True):
        folder = shutil.copytree(adapter, tmp_path / name)
        models.save_tokenizer(folder)
        definition = (folder / "tokenizer.json").read_text()
        own = definition.replace('"normalizer": null', '"normalizer": {"type": "NFC"}')
        (folder / "tokenizer.json").write_text(own)
        acme.deploy(folder, name)
    base, a, b = (plane.resolve(name).text.tokenizer for name in ("base", "a", "b"))
    loaded = plane.services.prompts._encoders
    assert a == b != base
    wait_until(lambda: loaded.keys() == {base, a})
    for name in "ab":
        acme.ok("DELETE", f"functions/{name}")
    wait_until(lambda: loaded.keys() == {base})


def test_functions_tokenizers_load_off_the_loop_and_never_push_out_a_backbones(
    plane, acme, monkeypatch
):
    base, loads = plane.resolve("base"), []
    others = [f"{n:064}" for n in range(limits.MAX_LOADED_TOKENIZERS + 1)]

    class Encoder:
        def __init__(self, path):
            loads.append((path.name, threading.current_thread()))

        def encode(self, *_, framed):
            return [1]

    async def main():
        prompts = Prompts(plane.services.artifacts)
        for digest in (base.text.tokenizer, *others, base.text.tokenizer, others[0]):
            await prompts.prepare(
                "t", replace(base, text=replace(base.text, tokenizer=digest)), ["a"]
            )

    wait_until(lambda: any(f.done() for f in plane.services.prompts._encoders.values()))
    monkeypatch.setattr(prompts_module, "Encoder", Encoder)
    asyncio.run(main())
    assert [name for name, _ in loads] == [base.text.tokenizer, *others, others[0]]
    assert threading.current_thread() not in {thread for _, thread in loads}


def test_own_templates_and_large_chats_stay_out_of_the_shared_process(plane, acme):
    base = plane.resolve("base")
    own = replace(base, text=replace(base.text, templates={"default": "{{ messages[0].content }}"}))
    small, large = (
        Chat([{"role": "user", "content": "a " * count}])
        for count in (1, limits.MAX_SHARED_CHAT_BYTES)
    )

    async def main():
        prompts = Prompts(plane.services.artifacts)
        assert await prompts.prepare("t", base, [small]) and not prompts._renderers
        with prompts._shared_renderer._process._lock:  # whoever needs it would wait for ever
            async with asyncio.timeout(60):
                as_chat = await prompts.prepare("t", own, [small])
                assert as_chat == await prompts.prepare("t", own, ["a "])
                with pytest.raises(InvalidInput, match="maximum context"):
                    await prompts.prepare("u", base, [large])
        process = prompts._renderers["t"][0]._process._process
        await prompts.prepare(
            "t", replace(own, target=replace(own.target, keep_alive_s=0)), [small]
        )
        await asyncio.to_thread(wait_until, lambda: process.poll() is not None)
        assert prompts._renderers.keys() == {"u"}

    asyncio.run(main())
