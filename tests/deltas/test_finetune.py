"""Fine-tunes become deltas that give what transformers gives with the same weights."""

import json
import shutil
from typing import NamedTuple, get_args

import numpy as np
import pytest
from tokenizers import Tokenizer

from sublet.deltas import budget, finetune, prompts
from sublet.deltas.lora import pack_adapter
from sublet.deltas.presets import CompressionReport, Preset
from sublet.deltas.samples import Sample, Sampler, Samples
from sublet.deltas.sweep import Sweep
from sublet.errors import InvalidInput
from sublet.loader.config import read_architecture
from sublet.loader.models import pack_model
from sublet.loader.packed import PackedFile
from sublet.loader.weights import Variant
from sublet.store.artifacts import FolderArtifacts
from sublet.text.config_build import pack_text
from testbed import finetunes, models
from testbed.folders import edit_json, edit_tensors
from testbed.local import prompt_logits
from tests.support.tools import TEMPLATES

GROWN, SHRUNK = models.VOCAB_SIZE + 20, 3000
BACKBONES = {
    "biased": {"family": "llama", "attention_bias": True, "mlp_bias": True},
    "tied": {"family": "qwen2", "tied": True},
    "qwen3": {"family": "qwen3", "dtype": "float16"},
    "banded": {"family": "mistral", "dtype": "float32", "vocab_size": SHRUNK + 30},
    "int8": {"family": "llama", "tied": True},
    "granite": {"family": "granite"},
    "experts": {"family": "mixtral"},
}
CASES = {
    "biased": ("biased", {}),
    "grown": ("biased", {"vocab_size": GROWN}),
    "tied": ("tied", {}),
    "tied and grown": ("tied", {"vocab_size": GROWN}),
    "head norms": ("qwen3", {}),
    "banded and shrunk": ("banded", {"vocab_size": SHRUNK}),
    "int8": ("int8", {}),
    "multipliers": ("granite", {}),
    "experts": ("experts", {}),
}


class Delta(NamedTuple):
    digest: str
    vocab_size: int
    report: CompressionReport
    file: PackedFile
    texts: Samples
    stages: list[tuple[str, float]]

    @property
    def patches(self):
        return self.file.index(Variant).patches


class Bench:
    def __init__(self, root, name):
        self.folder = models.tiny_model(root / "backbone", **BACKBONES[name])
        self.artifacts = FolderArtifacts(root / "artifacts")
        precision = "int8" if name == "int8" else "exact"
        self.digest = pack_model(self.folder, precision, self.artifacts, lambda _: None)[0].digest

    def compress(self, folder, preset="balanced", max_kl=None, calibration=None):
        text = pack_text(folder, self.artifacts, read_architecture(folder).vocab_size, None)
        stages, texts, collect = [], [], Sampler.collect
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Sampler, "collect", lambda *a: texts.append(collect(*a)) or texts[0])
            stored, vocab_size, report = finetune.compress(
                folder,
                self.digest,
                self.artifacts,
                text=text,
                preset=preset,
                max_kl=max_kl,
                calibration=calibration,
                progress=lambda *stage: stages.append(stage),
            )
        return Delta(stored.digest, vocab_size, report, self.open(stored.digest), texts[0], stages)

    def open(self, digest):
        return PackedFile.open(self.artifacts.path(digest)).verify()

    def logits(self, prompts, isa=None):
        return prompt_logits(self.artifacts, self.digest, prompts, isa)

    def assert_matches_transformers(self, folder, delta, kl_tolerance=0.03):
        rebuilt = finetunes.decompressed_model(folder, self.open(self.digest), delta.file)
        tokens = [*np.random.default_rng(0).integers(delta.vocab_size, size=30).tolist()]
        tokens.append(delta.vocab_size - 1)
        # The portable kernels do not round an int8 backbone's inputs, and neither does torch.
        served = models.log_softmax(self.logits([(delta.digest, tokens)], "portable")[0])
        errors = np.abs(served - finetunes.logprobs(rebuilt, tokens))
        assert errors.mean() < 0.005
        assert errors.max() < 0.05
        tuned = models.reference_model(folder)
        kl, agreement = finetunes.reference_divergence(tuned, rebuilt, delta.texts.held_out)
        assert delta.report.kl == pytest.approx(kl, rel=kl_tolerance, abs=1e-5)
        assert delta.report.top1_agreement == pytest.approx(agreement, abs=0.02)


@pytest.fixture(scope="module")
def benches(tmp_path_factory):
    return {name: Bench(tmp_path_factory.mktemp(name), name) for name in BACKBONES}


@pytest.fixture
def bench(benches):
    return benches["tied"]


@pytest.fixture
def tuned(bench, tmp_path):
    return finetunes.perturbed(tmp_path / "tuned", bench.folder)


def write_chats(path, count, answers=True):
    lines = [
        [{"role": "user", "content": f"Count to {n}."}]
        + [{"role": "assistant", "content": " ".join(map(str, range(n + 1)))}] * answers
        for n in range(count)
    ]
    path.write_text("".join(json.dumps({"messages": line}) + "\n" for line in lines))
    return path


@pytest.mark.parametrize("case", CASES)
def test_a_delta_and_its_report_match_transformers(benches, tmp_path, case):
    name, changes = CASES[case]
    bench = benches[name]
    folder = finetunes.perturbed(tmp_path / "tuned", bench.folder, **changes)

    delta = bench.compress(folder)

    assert delta.vocab_size == changes.get("vocab_size", models.VOCAB_SIZE)
    bench.assert_matches_transformers(folder, delta, 0.2 if name == "int8" else 0.03)
    assert delta.report.size_bytes == delta.file.size_bytes
    assert delta.report.original_bytes == 2 * models.reference_model(folder).num_parameters()


@pytest.mark.parametrize("format", ["sparse2", "sparse4"])
def test_the_sparse_forms_match_transformers(bench, tuned, monkeypatch, format):
    monkeypatch.setitem(budget.RECIPES, "smallest", budget.Recipe((format,)))

    delta = bench.compress(tuned, "smallest")

    assert {t.matrix.format for patch in delta.patches.values() for t in patch.terms} == {format}
    bench.assert_matches_transformers(tuned, delta)


def test_presets_trade_size_for_quality_and_all_beat_the_backbone(bench, tuned):
    deltas = [bench.compress(tuned, preset) for preset in get_args(Preset)]

    pair = (models.reference_model(folder) for folder in (tuned, bench.folder))
    bare_kl, _ = finetunes.reference_divergence(*pair, deltas[0].texts.held_out)
    quality, balanced, smallest = (delta.report for delta in deltas)
    assert quality.ratio < balanced.ratio < smallest.ratio
    assert quality.kl < balanced.kl < smallest.kl < bare_kl / 5


def test_the_same_fine_tune_gives_the_same_bytes_with_rising_progress(bench, tuned, tmp_path):
    dated = shutil.copytree(tuned, tmp_path / "dated")
    models.save_tokenizer(dated, template="{{ strftime_now('%S.%f') }}" + models.CHATML)
    first, second = bench.compress(dated), bench.compress(dated)

    assert first.digest == second.digest
    assert first.patches["head"] == first.patches["embed"]
    stages = list(dict(first.stages))
    assert stages == ["reading", "sampling", "probing", "compressing", "checking"]
    assert first.stages == sorted(first.stages, key=lambda one: (stages.index(one[0]), one[1]))
    assert not set(prompts.CALIBRATION) & set(prompts.HELD_OUT)


def test_deltas_an_adapter_and_the_backbone_share_a_batch(bench, tuned, tmp_path):
    grown = finetunes.perturbed(tmp_path / "grown", bench.folder, seed=1, vocab_size=GROWN)
    adapter = models.tiny_adapter(tmp_path / "adapter", bench.folder)
    variants = [
        bench.compress(tuned).digest,
        None,
        pack_adapter(adapter, bench.digest, bench.artifacts)[0].digest,
        bench.compress(grown, "quality").digest,
    ]
    batch = [(variant, range(5, 14 + 3 * at)) for at, variant in enumerate(variants)]

    for prompt, logits in zip(batch, bench.logits(batch), strict=True):
        np.testing.assert_array_equal(logits, bench.logits([prompt])[0])


@pytest.mark.parametrize("name", ["biased", "int8"])
def test_unchanged_tensors_cost_nothing(benches, tmp_path, name):
    bench = benches[name]
    folder = finetunes.perturbed(tmp_path / "tuned", bench.folder, only="1.mlp.up_proj.weight")

    [(param, patch)] = bench.compress(folder).patches.items()

    assert (param, [term.start for term in patch.terms]) == ("1.gate_up", [101])
    assert bench.compress(bench.folder).patches == {}


def test_norms_biases_and_a_few_tokens_are_kept_exactly(bench, tmp_path):
    folder = finetunes.perturbed(tmp_path / "tuned", bench.folder, only="norm", vocab_size=GROWN)
    models.save_tokenizer(folder, added_tokens=["<new>"], template="<new>" + models.CHATML)

    def train(tensors):
        tensors["model.embed_tokens.weight"][[1, 2, 90]] *= 2
        tensors["model.layers.0.self_attn.v_proj.bias"] += 1

    edit_tensors(folder / "model.safetensors", train)

    delta = bench.compress(folder, "smallest")

    assert delta.texts.calibration[0].tokens[0] == models.VOCAB_SIZE
    assert [(t.start, t.matrix.rows) for t in delta.patches["embed"].terms] == [
        (1, 2),
        (90, 1),
        (models.VOCAB_SIZE, 20),
    ]
    assert delta.report.kl < 1e-6


def test_a_fine_tune_may_untie_its_head_and_lack_a_template(bench, tuned):
    def untie(tensors):
        table = tensors["model.embed_tokens.weight"]
        tensors["lm_head.weight"] = (table * 1.1).astype(table.dtype)

    edit_tensors(tuned / "model.safetensors", untie)
    edit_json(tuned / "config.json", tie_word_embeddings=False)
    (tuned / "chat_template.jinja").unlink()

    bench.assert_matches_transformers(tuned, bench.compress(tuned))


@pytest.mark.parametrize(("count", "answers"), [(1, True), (40, True), (40, False)])
def test_a_file_calibrates_and_is_not_what_judges(bench, tuned, tmp_path, count, answers):
    delta = bench.compress(tuned, calibration=write_chats(tmp_path / "chats.jsonl", count, answers))

    seen, unseen = ({tuple(s.tokens[: s.prompt_tokens]) for s in part} for part in delta.texts)
    assert delta.report.calibration == "file"
    assert len(seen) <= count
    assert len(unseen) == (5 if count == 40 else len(prompts.HELD_OUT))
    assert not seen & unseen
    assert delta.report.kl < 0.05


def test_a_line_that_the_template_refuses_is_named(bench, tuned, tmp_path):
    refusing = "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}"
    models.save_tokenizer(tuned, template=refusing + models.CHATML)
    (tmp_path / "chats").write_text('\n{"messages": [{"role": "system", "content": "Hi"}]}')

    bench.compress(tuned)
    with pytest.raises(InvalidInput, match=r"Line 2 of the calibration file .*No system"):
        bench.compress(tuned, calibration=tmp_path / "chats")


def test_calls_in_a_file_are_rendered_as_when_they_are_served(bench, tuned, tmp_path):
    models.save_tokenizer(tuned, template=TEMPLATES["llama"])  # which refuses parallel calls
    calls = [{"id": id, "function": {"name": "clock", "arguments": "{}"}} for id in "ab"]
    messages = [
        {"role": "user", "content": "Time?"},
        {"role": "assistant", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": id, "content": "9:40"} for id in "ab"),
    ]
    (tmp_path / "chats").write_text(json.dumps({"messages": messages}))

    [sample] = bench.compress(tuned, "quality", calibration=tmp_path / "chats").texts.calibration

    prompt = Tokenizer.from_file(str(tuned / "tokenizer.json")).decode(sample.tokens)
    assert prompt.count('"parameters": {}') == 2


@pytest.mark.parametrize(("preset", "gentler"), [("smallest", "balanced"), ("quality", "none")])
def test_past_the_limit_nothing_is_stored(bench, tmp_path, preset, gentler):
    folder = finetunes.perturbed(tmp_path / "tuned", bench.folder, seed=9)
    pack_text(folder, bench.artifacts, models.VOCAB_SIZE, None)
    stored = bench.artifacts.scratch.parent
    before = set(stored.rglob("*"))

    with pytest.raises(InvalidInput, match=f"KL limit of 1e-06.*--compression {gentler}"):
        bench.compress(folder, preset, max_kl=1e-6)

    assert set(stored.rglob("*")) == before


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"seed": 1}, "same shapes, but its weights differ by 14"),
        ({"num_hidden_layers": 3}, "layers 3, not 2"),
        (
            {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}},
            "rope theta 5.0, not 10000.0",
        ),
    ],
)
def test_a_model_that_is_no_fine_tune_is_refused(bench, tmp_path, changes, cause):
    folder = models.tiny_model(tmp_path, **BACKBONES["tied"] | changes)

    assert cause in finetune.misfits(folder, bench.digest, bench.artifacts)[0]
    with pytest.raises(InvalidInput, match=cause):
        bench.compress(folder)


def test_experts_are_coded_whether_or_not_calibration_reaches_them(benches, tmp_path, monkeypatch):
    bench = benches["experts"]
    folder = finetunes.perturbed(tmp_path / "tuned", bench.folder)
    # One token chooses two of each layer's five experts.
    run, one_token = Sweep.run, [Sample([7], 1)]
    monkeypatch.setattr(Sweep, "run", lambda sweep, _, progress: run(sweep, one_token, progress))

    delta = bench.compress(folder, "quality", max_kl=1)

    assert ("compressing", 1.0) in delta.stages
    rebuilt = finetunes.decompressed_model(folder, bench.open(bench.digest), delta.file)
    states = rebuilt, models.reference_model(folder), models.reference_model(bench.folder)
    ours, tuned, bare = (model.state_dict() for model in states)
    for name in filter(lambda name: ".mlp." in name, tuned):
        left, change = ((one[name] - tuned[name]).flatten(1).norm(dim=1) for one in (ours, bare))
        assert (left <= (0.15 if ".experts." in name else 0) * change).all(), name


def test_weights_that_overflow_are_refused(bench, tuned):
    def blow_up(tensors):
        tensors["model.layers.0.input_layernorm.weight"] *= 1e30

    edit_tensors(tuned / "model.safetensors", blow_up)

    with pytest.raises(InvalidInput, match="overflow"):
        bench.compress(tuned)
