"""Checkpoints that only vLLM runs. They are checked as far as we can, and kept as they came.

Each file of weights is an artifact of its own, so that a worker can link to it rather than copy it.
"""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Annotated, Any

import msgspec
import xxhash
from msgspec import Meta

from sublet import limits
from sublet.errors import InvalidInput
from sublet.loader import files
from sublet.loader.checkpoint import weight_paths
from sublet.loader.files import parse
from sublet.loader.packed import PackedFile, PackedWriter
from sublet.loader.saved import saved_tensors
from sublet.loader.schemes import quantisation_of
from sublet.models.spec import Foreign, Positions
from sublet.store.artifacts import Artifacts, Progress, Stored
from sublet_client.folders import MODEL_CONFIG, quoted

QUANTISATIONS = ("awq", "gptq", "fp8", "compressed-tensors")
CAUSAL_CLASSES = ("ForCausalLM", "LMHeadModel")
POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
TRANSPOSED_FAMILIES = ("gpt2",)  # whose matrices have a row for each input
NOT_LINEAR = ("embed", "lm_head", "wte", "wpe", ".experts.")
CHUNK_BYTES = 16 * limits.MIB


class Shard(msgspec.Struct, frozen=True):
    digest: str
    size_bytes: int
    checksum: int  # XXH3, which is quick enough to check at every load


class PassthroughCheckpoint(msgspec.Struct, frozen=True, tag="kept"):
    foreign: Foreign
    config: str  # config.json
    shards: list[Shard]
    linears: dict[str, tuple[int, int]]  # outputs and inputs of the modules that take LoRA

    @property
    def size_bytes(self) -> int:
        return sum(shard.size_bytes for shard in self.shards)

    def saved_name(self, module: str) -> str | None:
        """A checkpoint of the bare decoder, as GPT-2's is, lacks the first part of PEFT's names."""
        names = (module, module.partition(".")[2])
        return next((name for name in names if name in self.linears), None)


class Config(msgspec.Struct, kw_only=True):
    model_type: Annotated[str, Meta(pattern=r"^[\w-]{1,64}\Z")]
    architectures: Annotated[list[str], Meta(min_length=1)]
    vocab_size: Annotated[int, Meta(ge=1, le=limits.MAX_VOCAB_SIZE)]
    max_position_embeddings: Positions = limits.DEFAULT_CONTEXT_TOKENS


def read_foreign(folder: Path) -> Foreign:
    raw = files.read_json(folder / MODEL_CONFIG)
    classes = raw.get("architectures")
    if not isinstance(classes, list) or not any(str(c).endswith(CAUSAL_CLASSES) for c in classes):
        raise InvalidInput(
            f"{MODEL_CONFIG} has the architectures {quoted([str(classes)])}. A backbone must be a "
            "causal language model, of text alone."
        )
    if positions := [raw[key] for key in POSITION_KEYS if raw.get(key) is not None]:
        raw["max_position_embeddings"] = positions[0]
    config = parse(MODEL_CONFIG, {k: v for k, v in raw.items() if v is not None}, Config)
    method = quantisation_of(folder, raw).get("quant_method")
    if method and method not in QUANTISATIONS:
        raise InvalidInput(
            f"Checkpoints quantised with {quoted([method])} are not supported. A vLLM worker takes "
            f"{quoted(QUANTISATIONS)}."
        )
    return Foreign(config.model_type, config.vocab_size, config.max_position_embeddings, method)


def keep_checkpoint(
    folder: Path, foreign: Foreign, artifacts: Artifacts, progress: Progress
) -> Stored:
    """The digest is that of the index, and the size that of the weights."""
    config = files.read_json(folder / MODEL_CONFIG)
    config.pop("auto_map", None)  # it names the model's own code, which is never run
    if quantisation := quantisation_of(folder, config):
        config["quantization_config"] = quantisation
    paths = weight_paths(folder)
    linears = _linears(paths, foreign, quantisation)
    shards = []
    for done, path in enumerate(paths):
        progress(done / len(paths))
        shards.append(_store(path, artifacts))
    kept = PassthroughCheckpoint(foreign, json.dumps(config, sort_keys=True), shards, linears)
    with PackedWriter(artifacts) as writer:
        return writer.finish(kept)._replace(size_bytes=kept.size_bytes)


def read_passthrough(digest: str, artifacts: Artifacts) -> PassthroughCheckpoint:
    return PackedFile.open(artifacts.path(digest)).verify().index(PassthroughCheckpoint)


def link(source: Path, target: Path) -> None:
    """A second name for the file, or a copy where that cannot be."""
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        shutil.copyfile(source, target)


def _store(path: Path, artifacts: Artifacts) -> Shard:
    digest, checksum = hashlib.sha256(), xxhash.xxh3_64()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
            checksum.update(chunk)
    shard = Shard(digest.hexdigest(), path.stat().st_size, checksum.intdigest())
    # The original stays, for another attempt at this build.
    link(path, artifacts.scratch / path.name)
    artifacts.put(artifacts.scratch / path.name, shard.digest)
    return shard


def _linears(
    paths: list[Path], foreign: Foreign, quantisation: dict[str, Any]
) -> dict[str, tuple[int, int]]:
    """From the headers. A quantised matrix packs several weights into a word of 32 bits."""
    linears = {}
    for tensors in map(saved_tensors, paths):
        for tensor in tensors:
            (module, _, role), shape = tensor.name.rpartition("."), tensor.shape
            if any(word in module for word in NOT_LINEAR):
                continue
            if role == "weight_shape" and shape == (2,):
                rows, columns = tensor.map(("I32", "I64")).tolist()
            elif role == "weight" and len(shape) == 2:
                rows, columns = shape[::-1] if foreign.family in TRANSPOSED_FAMILIES else shape
            elif role == "qweight" and len(shape) == 2:
                bits = quantisation.get("bits") or quantisation.get("w_bit")
                if bits not in (2, 3, 4, 8):
                    raise InvalidInput(f"{MODEL_CONFIG}: quantization_config needs 2 to 8 bits.")
                columns, rows = shape
                if foreign.quantisation == "awq":
                    rows = rows * 32 // bits
                else:
                    columns = columns * 32 // bits
            else:
                continue
            linears[module] = (int(rows), int(columns))
    if not linears:
        raise InvalidInput("The weights hold no layers.")
    return linears
