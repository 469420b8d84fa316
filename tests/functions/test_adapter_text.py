"""A run of checkpoints packs its tokenizer once, and never gets a stale or a damaged one."""

import shutil
from unittest.mock import Mock

from sublet.functions import pipeline
from sublet.loader.packed import PackedFile
from testbed import models


def test_text_is_packed_again_only_if_it_may_differ(
    plane, acme, two_adapters, tmp_path, monkeypatch
):
    first, second = (shutil.copytree(one, tmp_path / one.name) for one in two_adapters)
    for folder in (first, second):
        models.save_tokenizer(folder, template="{{ messages[0].content }}")
    packing = Mock(wraps=pipeline.pack_text)
    monkeypatch.setattr(pipeline, "pack_text", packing)

    def deployed(folder):
        """Its text, and whether that was packed."""
        packing.reset_mock()
        assert acme.deploy(folder, "policy", keep_versions=1)["error"] is None
        return plane.resolve("policy").text, packing.called

    text, _ = deployed(first)
    assert deployed(second) == (text, False)
    assert text.tokenizer in plane.collect()
    assert deployed(second) == (text, True)

    path = plane.services.artifacts.path(text.tokenizer)
    path.chmod(0o600)
    path.write_bytes(path.read_bytes()[::-1])
    assert deployed(first) == (text, True)
    PackedFile.open(path).verify()

    (second / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    assert deployed(second)[0].templates == {"default": "{{ messages[-1].content }}"}
