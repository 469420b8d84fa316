"""Our artifacts as the folders that vLLM loads. It never sees a file that a tenant wrote."""

import json
import mmap
import shutil
from pathlib import Path

import numpy as np
import xxhash

from sublet import limits
from sublet.errors import DamagedArtifact, InvalidInput, Unavailable
from sublet.loader.matrix import unpack
from sublet.loader.packed import PackedFile
from sublet.loader.passthrough import TRANSPOSED_FAMILIES, PassthroughCheckpoint, Shard, link
from sublet.loader.saved import LENGTH_BYTES
from sublet.loader.weights import Model, Term, Variant
from sublet.models.spec import EMBED, HEAD, ROUTER
from sublet.store.artifacts import Artifacts
from sublet.text.detokenizer import TokenizerIndex
from sublet.vllm_backend.merge import Merger, product, save, shard_name
from sublet_client.folders import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MODEL_CONFIG, MODEL_INDEX

PLAIN_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# For a checkpoint that we do not read, beside the names that it has itself.
LORA_MODULES = {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
ROUTERS = {"gate", "router"}


class Exports:
    """Every method may block on the disk or on S3."""

    def __init__(self, artifacts: Artifacts) -> None:
        self._artifacts = artifacts

    def size_bytes(self, model: str) -> int:
        """Of the weights, as vLLM will hold them."""
        file = self._open(model)
        index = _index(file)
        return (
            index.size_bytes
            if isinstance(index, PassthroughCheckpoint)
            else Merger(file, None).size_bytes
        )

    def rank(self, model: str, variant: str) -> int | None:
        """The variant's largest rank, or None unless it is an adapter that vLLM can express."""
        terms = self._low_rank_terms(model, self._open(variant))
        return max(term.matrix.columns for term in terms.values()) if terms else None

    def lora_modules(self, model: str) -> list[str]:
        """Left to itself, vLLM 0.32 prepares the head too, and then crashes at prompt scores."""
        index = _index(self._open(model))
        if isinstance(index, PassthroughCheckpoint):
            names = LORA_MODULES.union(index.linears)
        else:
            names = set(_low_rank_modules(index).values())
        return sorted({name.rpartition(".")[2] for name in names} - ROUTERS)

    def write_model(self, model: str, merged: str | None, tokenizer: str, folder: Path) -> str:
        """Gives the type of the weights."""
        folder.mkdir(parents=True)
        self._write_tokenizer(tokenizer, folder)
        file = self._open(model).verify()
        variant = self._open(merged).verify() if merged else None
        if isinstance(kept := _index(file), PassthroughCheckpoint):
            self._write_kept(kept, variant, folder)
            config = json.loads(kept.config)
            return str(config.get("dtype") or config.get("torch_dtype") or "float32")
        merger = Merger(file, variant)
        _check_disk(folder, merger.size_bytes)
        merger.write(folder)
        return merger.dtype

    def write_adapter(self, model: str, variant: str, folder: Path) -> None:
        """One rank for all modules, padded with zeros, and every scale folded into B."""
        file = self._open(variant).verify()
        terms, tensors = self._low_rank_terms(model, file), {}
        rank = max(term.matrix.columns for term in terms.values())
        for module, term in terms.items():
            assert term.down
            name, padding = f"base_model.model.{module}", (0, rank - term.matrix.columns)
            up = unpack(file.matrix(term.matrix)) * np.float32(term.factor)
            down = unpack(file.matrix(term.down))
            tensors[f"{name}.lora_A.weight"] = np.pad(down, (padding, (0, 0)))
            tensors[f"{name}.lora_B.weight"] = np.pad(up, ((0, 0), padding))
        folder.mkdir(parents=True)
        _check_disk(folder, sum(values.nbytes for values in tensors.values()))
        save(tensors, folder / ADAPTER_WEIGHTS)
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": [*terms]}
        (folder / ADAPTER_CONFIG).write_text(json.dumps(config))

    def _open(self, digest: str) -> PackedFile:
        return PackedFile.open(self._artifacts.path(digest))

    def _low_rank_terms(self, model: str, variant: PackedFile) -> dict[str, Term]:
        """By module. Empty if the variant holds anything else."""
        index, patches = _index(self._open(model)), variant.index(Variant).patches
        if isinstance(index, PassthroughCheckpoint):
            return {module: patch.terms[0] for module, patch in patches.items()}
        names = _low_rank_modules(index)
        terms = {}
        for param, patch in patches.items():
            if patch.scale or patch.bias:
                return {}
            for term in patch.terms:
                if not term.down or not (name := names.get((param, term.start, term.matrix.rows))):
                    return {}
                terms[name] = term
        return terms if variant.index(Variant).vocab_size == index.architecture.vocab_size else {}

    def _write_tokenizer(self, digest: str, folder: Path) -> None:
        """vLLM gets token ids, and needs this only for grammars."""
        file = self._open(digest).verify()
        definition = file.array(file.index(TokenizerIndex).definition)
        (folder / "tokenizer.json").write_bytes(definition.data)
        config = {"tokenizer_class": "PreTrainedTokenizerFast"}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))

    def _write_kept(
        self, kept: PassthroughCheckpoint, variant: PackedFile | None, folder: Path
    ) -> None:
        if variant and kept.foreign.quantisation:
            raise InvalidInput(
                "vLLM cannot load this adapter, and it cannot be merged into quantised weights. "
                "If its rank is high, ask the operator to raise vLLM's --max-lora-rank."
            )
        _check_disk(folder, kept.size_bytes if variant else 0)
        (folder / MODEL_CONFIG).write_text(kept.config)
        names: dict[str, str] = {}
        for number, shard in enumerate(kept.shards):
            source, target = self._verified(shard), folder / shard_name(number)
            (shutil.copyfile if variant else link)(source, target)
            with target.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(LENGTH_BYTES), "little")))
                start = file.tell()
            names |= {name: target.name for name in header if name != "__metadata__"}
            for module, patch in variant.index(Variant).patches.items() if variant else ():
                if variant and (entry := header.get(f"{kept.saved_name(module)}.weight")):
                    dtype, offset = PLAIN_DTYPES[entry["dtype"]], start + entry["data_offsets"][0]
                    weights = np.memmap(target, dtype, "r+", offset, tuple(entry["shape"]))
                    rows = weights.T if kept.foreign.family in TRANSPOSED_FAMILIES else weights
                    rows[:] = rows + product(variant, patch.terms[0])
        (folder / MODEL_INDEX).write_text(json.dumps({"metadata": {}, "weight_map": names}))

    def _verified(self, shard: Shard) -> Path:
        path = self._artifacts.path(shard.digest)
        try:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                is_sound = xxhash.xxh3_64_intdigest(memoryview(data)) == shard.checksum
        except (OSError, ValueError):
            is_sound = False
        if not is_sound:
            raise DamagedArtifact("A stored file of this backbone is damaged. Add it again.")
        return path


def _index(file: PackedFile) -> Model | PassthroughCheckpoint:
    return file.index(Model | PassthroughCheckpoint)  # type: ignore[arg-type]


def _low_rank_modules(model: Model) -> dict[tuple[str, int, int], str]:
    """The names of those that vLLM has LoRA for, by their param, first row and rows."""
    return {
        (module.param, module.start, module.shape[0]): name
        for name, module in model.architecture.modules(routed=False).items()
        if module.is_matrix
        and module.param not in (EMBED, HEAD)
        and not module.param.endswith(f".{ROUTER}")
    }


def _check_disk(folder: Path, coming_bytes: int) -> None:
    if shutil.disk_usage(folder).free - coming_bytes < limits.DISK_RESERVE_BYTES:
        raise Unavailable(
            f"The worker's disk has no room for the {coming_bytes:,} bytes that vLLM needs to load "
            "this model. Tell its operator.",
            code="disk_full",
        )
