"""An adapter's tokenizer and text settings, packed once for a run of checkpoints.

Trainers save the same tokenizer with every checkpoint, and packing it takes twice as long as all
the rest of a LoRA's build.
"""

import contextlib
import hashlib

import msgspec

from sublet.errors import DamagedArtifact
from sublet.functions import collection, pipeline, releases
from sublet.functions.pipeline import Build
from sublet.functions.specs import FunctionSpec
from sublet.loader.packed import PackedFile
from sublet.text.config import TextConfig
from sublet_client import __version__
from sublet_client.fingerprints import files_digest
from sublet_client.folders import TEXT_FILES


def pack(
    build: Build, spec: FunctionSpec, weights: str, vocab_size: int, inherited: TextConfig
) -> tuple[TextConfig, str | None]:
    """With a digest of all that it was made from, if the folder has any of that."""
    sent = {path.name: path for path in build.folder.iterdir() if path.name in TEXT_FILES}
    sources = msgspec.json.encode([files_digest(sent, None), vocab_size, inherited, __version__])
    digest = hashlib.sha256(sources).hexdigest() if sent else None
    text = _of_last_version(build, spec, weights, digest) if digest else None
    return text or pipeline.pack_text(build, vocab_size, inherited), digest


def _of_last_version(
    build: Build, spec: FunctionSpec, weights: str, digest: str
) -> TextConfig | None:
    """Weights that come again may come to repair their version, so then all is stored anew."""
    with build.database.writing() as connection:
        last = releases.newest_version(connection, spec.tenant_id, spec.name)
        live = releases.live_version(connection, spec.tenant_id, spec.name)
        if not (last and last.declared and last.declared.text_digest == digest):
            return None
        if weights in (last.digest, live and live.digest):
            return None
        text = msgspec.json.decode(last.text, type=TextConfig)
        collection.claim(connection, build.id, text.tokenizer)
    with contextlib.suppress(DamagedArtifact):
        PackedFile.open(build.artifacts.path(text.tokenizer)).verify()
        return text
    return None
