"""Greedy answers, and a stream that is certain to be running while a test does something else."""

import contextlib
import os
from decimal import Decimal
from typing import NamedTuple

import psutil

LONG_TOKENS = 2000
# A tiny model would write that many in a second, while the test is held up.
BRAKE = """
import os, sys, time
if sys.orig_argv[-2:-1] == ["worker"]:
    from sublet.engine.runner import ModelRunner
    def braking(self, slices, run=ModelRunner.run):
        if os.path.exists(os.path.join(os.path.dirname(__file__), "brake")):
            time.sleep(0.02)
        return run(self, slices)
    ModelRunner.run = braking
"""


class Answer(NamedTuple):
    text: str
    output_tokens: int


class Stream:
    """It has begun once it is made, as a stream's headers come with its first token."""

    def __init__(self, tenant, model, tokens):
        self._chunks = tenant.openai.completions.create(
            model=model,
            prompt="The user wants",
            max_tokens=tokens,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
            # Asking for a pace has each token sent by itself, so the stream lasts longer.
            extra_body={"ignore_eos": True, "slo": {"tbt_ms": 250}},
        )

    def finish(self) -> Answer:
        chunks = list(self._chunks)
        text = "".join(choice.text for chunk in chunks for choice in chunk.choices)
        return Answer(text, chunks[-1].usage.completion_tokens)


def answer(tenant, model, tokens=24) -> Answer:
    return Stream(tenant, model, tokens).finish()


def with_brake(folder, more="") -> dict:
    """The environment for a server in `folder` that can be `braked`. Its processes run `more`."""
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(BRAKE + more)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}


@contextlib.contextmanager
def braked(server):
    assert (server.folder / "sitecustomize.py").exists(), "Start it `with_brake`."
    (server.folder / "brake").touch()
    try:
        yield
    finally:
        (server.folder / "brake").unlink()


@contextlib.contextmanager
def frozen_stream(server, tenant, model):
    """A stream of LONG_TOKENS, with the worker suspended in its middle until the block ends."""
    worker = server.child("worker")
    with braked(server):
        stream = Stream(tenant, model, LONG_TOKENS)
        worker.suspend()
    try:
        assert Decimal(tenant.usage()["held"]) > 0, "The stream ended too soon."
        yield stream
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.resume()


def let_cool(server, tenant, *models):
    """Cut their keep-alive to a second, once the test has looked at them warm."""
    server.admin.call("PATCH", f"/admin/tenants/{tenant.name}", json={"max_keep_alive_s": 1})
    for model in models:
        answer(tenant, model, 1)  # a call tells the worker
