"""A month ends under a running server, whose gateway and jobs read a clock that the test sets."""

import os
import time

import openai
import pytest

from testbed.server import Server, wait_until
from tests.billing.books import at
from tests.support.webhooks import Receiver

YEAR = time.gmtime().tm_year + 2
CLOCK = """
import os, sys, time
_real, _file = time.time, os.open({path!r}, os.O_RDONLY)
if "worker" not in sys.orig_argv:  # whose gRPC server would wait until that time
    time.time = lambda: _real() + int(os.pread(_file, 20, 0))
    time.time_ns = lambda: int(time.time() * 1e9)
"""


def test_a_limit_begins_anew_at_midnight_and_the_month_is_invoiced(tmp_path, tiny_llama):
    offset = tmp_path / "offset"
    offset.touch()
    (tmp_path / "sitecustomize.py").write_text(CLOCK.format(path=str(offset)))

    def set_clock(moment):
        with offset.open("r+") as file:  # in place, as it is being read
            file.write(f"{at(moment) - time.time():20.0f}")

    def call(tokens):
        more = {"max_tokens": tokens, "extra_body": {"ignore_eos": True}}
        return tenant.openai.completions.create(model="tiny", prompt=[5], **more)

    set_clock(f"{YEAR}-01-31T23:30")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with (
        Receiver() as receiver,
        Server(tmp_path, PYTHONPATH=path, **receiver.environment) as server,
    ):
        server.add_backbone("tiny", tiny_llama, price_input=0, price_output=10**6)
        tenant = server.tenant("acme", credit="0")
        server.admin.call("PUT", "/admin/tenants/acme/terms", json={"monthly_limit": 5})
        january = call(5)
        with pytest.raises(openai.RateLimitError, match="monthly limit"):
            call(1)
        assert wait_until(lambda: receiver.events)[0]["data"]["left"] == "0.00"
        so_far = tenant.get("/v1/invoices/current")

        set_clock(f"{YEAR}-02-01T00:00:01")
        call(2)
        server.admin.call("POST", "/admin/tenants/acme/refunds", json={"request_id": january.id})
        february = tenant.get("/v1/invoices/current")
        sums = [february[name] for name in ("month", "opening_balance", "charged", "refunded")]
        assert sums == [f"{YEAR}-02", "-5.00", "2.00", "5.00"]
        assert tenant.get("/v1/invoices")["data"] == []

        set_clock(f"{YEAR}-02-01T01:01")
        server.child("jobs").kill()  # a running one doubts a jump, and its successor does not
        wait_until(lambda: tenant.get("/v1/invoices")["data"])
        final = tenant.get(f"/v1/invoices/{YEAR}-01")
        assert final == so_far | {"final": True, "issued_at": final["issued_at"]}
        assert (final["total"], len(receiver.events)) == ("5.00", 1)
        assert server.admin.get("/admin/ledger")["ok"]
    assert "Traceback" not in server.log, server.log
