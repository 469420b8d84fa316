"""The prices that the operator sets, as calls get them."""

import time
from types import SimpleNamespace

import pytest

from sublet.billing.money import Prices
from sublet.billing.tiers import whole_model_prices
from sublet.errors import InvalidInput
from sublet.platform.calls import costs
from sublet.settings import Settings
from tests.support.control import acme, open_plane, plane

__all__ = ["acme", "plane"]  # fixtures


def test_a_whole_model_with_no_backbone_has_the_prices_of_the_settings(plane, acme, tiny_llama):
    assert acme.deploy(tiny_llama, "alone")["error"] is None
    assert plane.resolve("alone").prices == Prices(100_000, 50_000, 400_000)
    prices = {"whole_price_input": "3", "whole_price_output": "9"}
    with open_plane(
        plane.settings.data, database_url=plane.settings.database_url, **prices
    ) as dear:
        assert dear.resolve("alone").prices == Prices(3_000_000, 3_000_000, 9_000_000)
        assert dear.resolve("base").prices == Prices(100_000, 50_000, 400_000)
    with pytest.raises(InvalidInput, match="SUBLET_WHOLE_PRICE_CACHED"):
        whole_model_prices(Settings(whole_price_cached="free"))


def quote(account, model="base"):
    """Each tier's three prices and its multiplier."""
    rows = account.ok("GET", f"prices/{model}")["data"]
    return {row.pop("tier"): " ".join(row.values()) for row in rows}


def test_a_backbones_new_prices_are_a_rule_that_ends_with_it(plane, acme, tiny_llama):
    plane.admin.ok("PATCH", "backbones/base", json={"price_input": "0.01"})
    assert quote(acme)["default"] == "0.01 0.01 0.40 1.00"
    changed = plane.admin.ok("PATCH", "backbones/base", json={"price_cached": "0"})
    assert (changed["price_input"], quote(acme)["flex"]) == ("0.01", "0.01 0.00 0.40 0.50")
    assert len(plane.admin.ok("GET", "prices")["data"]) == 2
    plane.admin.ok("DELETE", "backbones/base")
    plane.admin.deploy(tiny_llama, "base", price_output="7")
    assert quote(acme)["default"] == "0.10 0.05 7.00 1.00"


def test_the_narrowest_rule_wins_from_its_date(plane, acme, monkeypatch):
    other, later = plane.tenant("other"), time.time() + 86_400

    def rule(input=None, **fields):
        texts = {"price_input": input, "price_output": "9"} if input else {}
        return plane.admin.ok("POST", "prices", json=texts | fields)["id"]

    begun = rule("1", backbone="base")
    rule("2", backbone="base", tier="flex")
    rule("3", tenant="acme")
    rule(tenant="acme", tier="priority", price_multiplier="1.5")
    rule(tenant="acme", effective_at=later)
    plane.admin.ok("DELETE", f"prices/{rule('8', tenant='other', effective_at=later)}")
    theirs = {
        "priority": "1.00 1.00 9.00 2.00",
        "default": "1.00 1.00 9.00 1.00",
        "flex": "2.00 2.00 9.00 1.00",
    }
    assert quote(other) == theirs
    assert list(quote(acme).values()) == [f"3.00 3.00 9.00 {m}" for m in ("1.50", "1.00", "0.50")]
    monkeypatch.setattr(costs, "time", SimpleNamespace(time=lambda: later))
    assert (quote(other), quote(acme)) == (theirs, theirs | {"priority": "1.00 1.00 9.00 1.50"})

    assert plane.admin.send("DELETE", f"prices/{begun}").status_code == 409
    for fields, status in (
        ({"effective_at": 1}, 400),
        ({"effective_at": later * 1000}, 400),
        ({"price_input": "1"}, 400),
        ({"price_multiplier": "2"}, 400),
        ({"tenant": "nobody"}, 404),
        ({"backbone": "none"}, 404),
    ):
        assert plane.admin.send("POST", "prices", json=fields).status_code == status
