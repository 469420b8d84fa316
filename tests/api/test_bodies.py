"""The bounds on JSON, against a count made by walking the parsed value."""

import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sublet import limits
from sublet.api.common import bodies, structure
from sublet.api.common.shares import Share, Shares
from sublet.errors import InvalidInput, Overloaded, TooLarge, Unavailable

TEXT = st.text('[]{}":,\\a')
VALUES = st.recursive(
    TEXT | st.integers(),
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=12,
)


def measure(value):
    if not isinstance(value, list | dict):
        return {"MAX_JSON_DEPTH": 0, "MAX_JSON_NODES": 0, "MAX_JSON_VALUES": 1}
    inner = [measure(item) for item in (value.values() if isinstance(value, dict) else value)]
    fields = len(value) if isinstance(value, dict) else 0
    return {
        "MAX_JSON_DEPTH": 1 + max((one["MAX_JSON_DEPTH"] for one in inner), default=0),
        "MAX_JSON_NODES": 1 + fields + sum(one["MAX_JSON_NODES"] for one in inner),
        "MAX_JSON_VALUES": sum(one["MAX_JSON_VALUES"] for one in inner) or 1,
    }


@settings(derandomize=True, deadline=None, max_examples=60)
@given(VALUES, st.integers(1, 9))
def test_the_limits_are_exact_wherever_a_slice_ends(value, slice_bytes):
    value = ["padding", value]
    text, sizes = json.dumps(value).encode(), measure(value)
    with mock.patch.object(structure, "SLICE_BYTES", slice_bytes):
        with mock.patch.multiple(limits, **sizes):
            assert bodies.parse_json(text, list) == value
        for name, size in sizes.items():
            with mock.patch.object(limits, name, size - 1), pytest.raises((InvalidInput, TooLarge)):
                bodies.parse_json(text, list)


def test_long_numbers_are_refused_and_long_digits_in_text_are_not():
    digits = b"9" * 100_000
    assert bodies.parse_json(b'["%s", 5]' % digits, list) == [digits.decode(), 5]
    with pytest.raises(InvalidInput, match="digits"):
        bodies.parse_json(b"[%s]" % b",".join([digits[:4000]] * 20), list)


def test_nesting_that_would_overflow_the_stack_is_refused():
    with pytest.raises(InvalidInput, match="nested"):
        bodies.parse_json(b"[" * 30_000 + b"]" * 30_000, list)


def test_one_tenants_requests_leave_room_for_the_others(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TENANT_REQUESTS", 2)
    monkeypatch.setattr(limits, "MAX_BUFFERED_BYTES", limits.MAX_TENANT_BUFFERED_BYTES)
    shares = Shares()
    first, second, third, other = all = [Share(shares) for _ in range(4)]
    for share, tenant in [(first, "a"), (second, "a"), (other, "b")]:
        share.open(tenant)
    with pytest.raises(Overloaded):
        third.open("a")
    first.grow(limits.MAX_TENANT_BUFFERED_BYTES)
    with pytest.raises(Overloaded):
        second.grow(1)
    other.grow(limits.MIB)
    with pytest.raises(Unavailable):
        other.grow(1)
    for share in all:
        share.close()
    assert not (shares.total_bytes or shares.requests or shares.body_bytes)
