"""Which tokenizers a gateway keeps loaded, and whose processes make prompts tokens."""

import asyncio
import shutil
import threading
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace
from transformers import AutoTokenizer

from sublet import limits
from sublet.errors import InvalidInput
from sublet.platform.calls import encoders
from sublet.platform.calls.prompts import Prompts
from sublet.store.artifacts import FolderArtifacts
from sublet.text.chat import Chat
from sublet.text.config_build import pack_text
from testbed import models
from testbed.server import is_gone, wait_until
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
    loaded = plane.services.prompts._encoders._loaded
    assert a == b != base
    wait_until(lambda: loaded.keys() == {base, a})
    for name in "ab":
        acme.ok("DELETE", f"functions/{name}")
    wait_until(lambda: loaded.keys() == {base})


def test_a_tenants_tokenizers_load_off_the_loop_and_push_out_only_its_own(plane, acme, monkeypatch):
    base, loads = plane.resolve("base"), []
    quiet, *busy = (f"{n:064}" for n in range(limits.MAX_LOADED_TOKENIZERS + 2))

    class Encoder:
        has_changed = False

        def __init__(self, path):
            loads.append((path.name, threading.current_thread()))

        def hand_over(self):
            return self

    class Artifacts:
        path = Path

    async def main():
        pool = encoders.Encoders(Artifacts)
        for digest in (base.text.tokenizer, quiet, *busy, base.text.tokenizer, quiet, busy[0]):
            model = replace(base, text=replace(base.text, tokenizer=digest))
            await pool.run("quiet" if digest == quiet else "busy", model, bool)

    preloaded = plane.services.prompts._encoders._loaded
    wait_until(lambda: any(e.done() and e.result().is_warm for e, _ in [*preloaded.values()]))
    monkeypatch.setattr(encoders, "Encoder", Encoder)
    asyncio.run(main())
    assert [name for name, _ in loads] == [base.text.tokenizer, quiet, *busy, busy[0]]
    assert threading.current_thread() not in {thread for _, thread in loads}


def test_a_tenant_waits_only_for_its_own_process_which_ends_with_the_keep_alive(
    plane, acme, monkeypatch
):
    base, chat = plane.resolve("base"), Chat([{"role": "user", "content": "Hello"}])
    monkeypatch.setattr(encoders, "THREADS", 2)

    async def main():
        prompts = Prompts(plane.services.artifacts)
        expected = await prompts.prepare("slow", base, [chat])
        kept = prompts._encoders._kept
        process = psutil.Process(kept["slow", base.text.tokenizer].encoder._process._process.pid)
        process.suspend()
        try:
            for _ in range(3):  # nor do calls that are given up take more threads
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(prompts.prepare("slow", base, [chat]), 0.01)
            assert await asyncio.wait_for(prompts.prepare("other", base, [chat]), 60) == expected
        finally:
            process.resume()
        brief = replace(base, target=replace(base.target, keep_alive_s=0))
        assert await prompts.prepare("slow", brief, [chat]) == expected
        await asyncio.to_thread(wait_until, lambda: is_gone(process))
        assert [tenant for tenant, _ in kept] == ["other"]

    asyncio.run(main())


def test_the_tokens_of_all_prompts_have_a_limit(plane, acme, monkeypatch):
    base = plane.resolve("base")
    monkeypatch.setattr(limits, "MAX_PROMPT_TOKENS", 3000)

    async def main():
        prompts = Prompts(plane.services.artifacts)
        tokens, _ = await prompts.prepare("t", base, ["#" * 1000] * 3)
        assert list(map(len, tokens)) == [1000] * 3
        for many in (["#" * 1000] * 128, [[5] * 1000] * 4):
            with pytest.raises(InvalidInput, match="3,000 tokens together"):
                await prompts.prepare("t", base, many)

    asyncio.run(main())
