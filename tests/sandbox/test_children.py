"""What a parent is told when its child cannot start, fails, dies or grows."""

import os
import signal

import psutil
import pytest

from sublet.errors import InvalidInput
from sublet.sandbox.child import NotStarted
from sublet.sandbox.confined import Confined, Exhausted, Failed
from sublet.sandbox.forks import ForkServer
from testbed import models
from testbed.server import is_gone, wait_until
from tests.support.tokenizers import Packed

MODULE = """
import os, sys
from sublet.errors import InvalidInput
from sublet.sandbox import confined, forks

def answer(order):
    while order == "spin":
        pass
    if order == "refuse":
        raise InvalidInput("No.", param="p", code="c")
    b"a" * {"grow": 64 << 20, "burst": 1 << 30, "pid": 0}[order]
    return os.getpid()

print("a library's warning", file=sys.stderr)
confined.limit_memory(512 << 20)
if sys.argv[1:]:
    forks.serve(lambda channel, _: confined.Calls(channel).serve(answer, 0.5, 0, 32 << 20))
else:
    confined.serve(answer, 512 << 20, 0.5, 0)
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    (tmp_path / "orders.py").write_text(MODULE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("forks", [False, True])
def test_a_call_fails_alone_and_with_its_cause(path, forks):
    confined = Confined(ForkServer("orders", "fork") if forks else "orders")
    first = confined.ask("pid")
    with pytest.raises(InvalidInput) as refusal:
        confined.ask("refuse")
    assert (refusal.value.message, refusal.value.param, refusal.value.code) == ("No.", "p", "c")
    with pytest.raises(Failed, match="MemoryError"):
        confined.ask("burst")
    assert confined.ask("pid") == first
    with pytest.raises(Exhausted, match="more time or memory"):
        confined.ask("spin")
    second = psutil.Process(confined.ask("pid"))
    second.kill()
    wait_until(lambda: is_gone(second))
    third = psutil.Process(confined.ask("pid"))
    del confined, refusal
    wait_until(lambda: is_gone(third))


def test_a_fork_that_has_grown_is_replaced_and_so_is_its_server(path):
    confined = Confined(ForkServer("orders", "fork"))
    grown = confined.ask("pid")
    os.kill(psutil.Process(grown).ppid(), signal.SIGKILL)
    assert confined.ask("grow") == grown != confined.ask("pid")


def test_a_missing_library_is_named_and_is_not_the_tenants_fault(path):
    models.save_tokenizer(path / "model")
    packed = Packed(path / "model", path / "store")
    broken = path / "minijinja.py"
    broken.write_text("raise ModuleNotFoundError(\"No module named 'minijinja'\")")
    with pytest.raises(NotStarted, match="No module named 'minijinja'") as failure:
        Packed(path / "model", path / "store")
    assert failure.value.status == 500
    encoder = packed.encoder()
    for _ in range(2):
        with pytest.raises(NotStarted, match="No module named 'minijinja'"):
            encoder.encode("#", 10, framed=True)
    broken.unlink()
    assert len(encoder.encode("#", 10, framed=True)) == 1
