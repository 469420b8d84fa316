"""Damaged uploads end in a version or in a refusal that names the cause, and leave no files."""

import json
import random

import pytest

from sublet.deltas.lora_config import Config

pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)

MULTIPART = {"content-type": "multipart/form-data; boundary=b"}
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PIECES = [
    b"\r\n",
    b"--b",
    b"--b--",
    b'"',
    b";",
    b"\0",
    b"\xff",
    b"../",
    b"*=",
    b"[" * 2000,
    b"9" * 30,
]
VALUES = [None, True, -1, 0, 3, 2**70, 1e308, "", "(", "\0", "\ud800", "q_proj", ".*", "all-linear"]
VALUES += [[value] for value in VALUES] + [{"q_proj": value} for value in VALUES] + [{"(": 2}]


def form(files, **fields):
    parts = [(f'name="{name}"', value.encode()) for name, value in fields.items()]
    parts += [(f'name="file"; filename="{name}"', data) for name, data in files.items()]
    head = "--b\r\nContent-Disposition: form-data; {}\r\n\r\n"
    return b"".join(head.format(d).encode() + data + b"\r\n" for d, data in parts) + b"--b--\r\n"


def damage(rng, data, within):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(min(within, len(data)))
        piece = rng.choice([b"", rng.randbytes(1), rng.choice(PIECES)])
        data = data[:at] + piece + data[at + rng.choice([0, 1, len(piece), 9]) :]
    return data


def outcomes(acme, bodies):
    seen = set()
    for body in bodies:
        reply = acme.send("POST", "functions", MULTIPART, content=body)
        error = (acme.finish(reply) if reply.status_code == 202 else reply.json())["error"]
        assert error is None or error["type"] == "invalid_request_error", (error, body[:2000])
        seen.add(error and error["message"])
    assert acme.plane.staged_files() == []
    return seen


@pytest.fixture
def files(two_adapters):
    return {name: (two_adapters[0] / name).read_bytes() for name in (CONFIG, WEIGHTS)}


def test_damaged_forms_and_weights(acme, files):
    rng = random.Random(1)
    whole = form(files, name="f", slo='{"ttft_ms": 500}', keep_alive_s="5")
    forms = [damage(rng, whole, 340) for _ in range(80)]
    weights = [
        form(files | {WEIGHTS: damage(rng, files[WEIGHTS], 600)}, name="f") for _ in range(20)
    ]
    seen = outcomes(acme, [*forms, *weights, whole])
    assert None in seen and len(seen) > 10


def test_odd_adapter_configs(acme, files):
    rng, config = random.Random(2), json.loads(files[CONFIG])
    edits = [{rng.choice(Config.__struct_fields__): rng.choice(VALUES)} for _ in range(50)]
    seen = outcomes(
        acme, [form(files | {CONFIG: json.dumps(config | e).encode()}, name="f") for e in edits]
    )
    assert None in seen and len(seen) > 10
