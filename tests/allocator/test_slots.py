"""Who gets a runner's slots, when each request in it takes an equal part of every step."""

from collections import Counter

import pytest

from sublet.allocator.prediction.latency import Costs, Latency
from sublet.allocator.request import Request
from sublet.allocator.residency.instances import Instance
from sublet.allocator.residency.memory import Item
from sublet.allocator.slots import MOST_UNREAD_TOKENS, Room, Slots

MODEL = Item("model", "model", 0, latency=Latency(Costs(*[1e-3] * 8)))


def add(slots, tenant, tier="default", weight=1, prompt_tokens=1, max_tokens=1):
    instance = Instance(tenant, "target", (MODEL,), MODEL, 0)
    request = Request("id", instance, [0] * prompt_tokens, prompt_tokens, max_tokens, 0, tier)
    slots.queues.add(request)
    slots.shares[tier].weights[tenant] = weight
    return request


def fill(slots, room, tier="default"):
    for request in slots.waiting(tier):
        if (victims := slots.displaced_by(request, room)) is None:
            break
        for victim in victims:
            slots.leave(victim)
        slots.enter(request, room)
    return Counter(request.instance.tenant for request in room.inside)


@pytest.mark.parametrize("weight", [1, 3])
def test_device_time_follows_weights_whatever_the_requests_sizes(weight):
    slots, room = Slots(), Room(4, 1)
    for _ in range(60):
        add(slots, "long", weight=weight, max_tokens=100)
    for _ in range(700):
        add(slots, "short", max_tokens=4)
    for _ in range(1000):
        fill(slots, room)
        slots.charge(0.02, [])
        for request in list(room.inside):
            request.tokens.append(0)
            request.computed = len(request.tokens)
            if request.output_tokens == request.max_tokens:
                slots.leave(request)
                slots.queues.remove(request)
    assert slots.device_s["long"] / slots.device_s["short"] == pytest.approx(weight, rel=0.15)


def test_a_newcomer_gets_its_share_at_once_but_not_from_what_cannot_resume():
    slots, room = Slots(), Room(6, 1)
    for tenant, expected in (("flood", {"flood": 6}), ("new", {"flood": 3, "new": 3})):
        for _ in range(10):
            add(slots, tenant)
        assert fill(slots, room) == expected
        slots.charge(1, [])
    room.inside = dict.fromkeys(room.inside, False)
    assert slots.displaced_by(add(slots, "last", "priority"), room) is None


def test_priority_has_slots_of_its_own_and_flex_keeps_some():
    slots, room = Slots(), Room(16, 1)
    for tier in ("flex", "default"):
        for _ in range(20):
            add(slots, tier, tier)
        held = fill(slots, room, tier)
    assert held == {"flex": 1, "default": 13}
    assert slots.displaced_by(add(slots, "priority", "priority"), room) == []


def test_prompts_and_kv_are_bounded():
    slots, room = Slots(), Room(16, 1, kv_tokens=2 * MOST_UNREAD_TOKENS)
    first, second = (add(slots, "a", prompt_tokens=MOST_UNREAD_TOKENS) for _ in range(2))
    assert fill(slots, room) == {"a": 1}
    first.computed = MOST_UNREAD_TOKENS
    assert fill(slots, room) == {"a": 2}
    assert slots.displaced_by(add(slots, "b", "priority"), room) == [second]
