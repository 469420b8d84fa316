import hashlib

import msgspec
import numpy as np
import pytest

from sublet.errors import DamagedArtifact
from sublet.loader.packed import ALIGNMENT_BYTES, ArrayRef, PackedFile, PackedWriter
from sublet.store.artifacts import FolderArtifacts

ARRAYS = [np.arange(5, dtype=np.uint8), np.arange(7, dtype=np.float32)]


class Index(msgspec.Struct):
    arrays: list[ArrayRef]


@pytest.fixture
def artifacts(tmp_path):
    return FolderArtifacts(tmp_path)


@pytest.fixture
def path(artifacts):
    with PackedWriter(artifacts) as writer:
        return artifacts.path(writer.finish(Index(list(map(writer.array, ARRAYS)))).digest)


def read(path):
    file = PackedFile.open(path).verify()
    return [file.array(ref) for ref in file.index(Index).arrays]


def rewrite(path, data):
    path.unlink()  # ext4 waits for the disk when a file is truncated and written again
    path.write_bytes(data)


def test_arrays_come_back_aligned_and_read_only(path):
    assert path.name == hashlib.sha256(path.read_bytes()).hexdigest()
    for array, expected in zip(read(path), ARRAYS, strict=True):
        np.testing.assert_array_equal(array, expected, strict=True)
        assert array.ctypes.data % ALIGNMENT_BYTES == 0
        assert not array.flags.writeable


def test_any_flipped_bit_is_noticed(path):
    whole = path.read_bytes()
    for position in range(len(whole)):
        for bit in (position % 8, 7):
            flipped = bytes([whole[position] ^ 1 << bit])
            rewrite(path, whole[:position] + flipped + whole[position + 1 :])
            with pytest.raises(DamagedArtifact):
                read(path)


def test_any_truncation_is_noticed(path):
    whole = path.read_bytes()
    for length in range(len(whole)):
        rewrite(path, whole[:length])
        with pytest.raises(DamagedArtifact):
            read(path)


def test_an_unfinished_file_leaves_nothing(artifacts):
    with PackedWriter(artifacts) as writer:
        writer.array(ARRAYS[0])

    assert list(artifacts.scratch.parent.iterdir()) == [artifacts.scratch]
    assert not list(artifacts.scratch.iterdir())
