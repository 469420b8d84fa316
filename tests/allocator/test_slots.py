"""Who gets a runner's slots, when each request in it takes an equal part of every step."""

from collections import Counter

import pytest

from sublet.allocator.prediction.latency import Costs, Latency
from sublet.allocator.request import Prompt, Request
from sublet.allocator.residency.instances import Instance
from sublet.allocator.residency.memory import Item
from sublet.allocator.slots import MOST_UNREAD_TOKENS, TURN_S, Room, SlotScheduler
from sublet.protocol.slo import Slo

MODEL = Item("model", "model", 0, latency=Latency(Costs(0.02, 0, 1e-4, 0, 0, 0, 0, 0)))
STEP_S = 0.02


class Runner:
    def __init__(self, slots, **limits):
        self.scheduler, self.room = SlotScheduler(slots), Room(slots, 1, **limits)
        self.now_s, self.done = 0.0, []

    def add(self, tenant, tier="default", weight=1, prompt_tokens=1, max_tokens=1, **fields):
        instance = Instance(tenant, "target", (MODEL,), MODEL, 0)
        prompt = Prompt([0] * prompt_tokens)
        request = Request("id", instance, prompt, max_tokens, self.now_s, tier, **fields)
        self.scheduler.add(request, weight, self.now_s)
        return request

    def fill(self):
        scheduler, room = self.scheduler, self.room
        for request, is_owed in scheduler.waiting(self.now_s):
            if is_owed and not scheduler.is_guaranteed(request, room):
                continue
            if (victims := scheduler.displaced_by(request, room)) is None:
                break
            for victim in victims:
                scheduler.leave(victim, self.now_s)
            scheduler.enter(request, room)
        return Counter(request.instance.tenant for request in room.inside)

    def run(self, seconds):
        """Each request that ends is sent again."""
        for _ in range(round(seconds / STEP_S)):
            self.fill()
            self.now_s += STEP_S
            self.scheduler.charge(STEP_S, [])
            for one in list(self.room.inside):
                self.scheduler.commit(one, one.pending, [0], self.now_s)
                if one.output_tokens == one.max_tokens:
                    self.scheduler.remove(one, True, self.now_s)
                    self.done.append(one)
                    weight = self.scheduler.shares.tenants[one.tier].weights[one.instance.tenant]
                    self.add(one.instance.tenant, one.tier, weight, 1, one.max_tokens, slo=one.slo)
        return self.scheduler.shares.device_s


@pytest.mark.parametrize("weight", [1, 3])
def test_device_time_follows_weights_whatever_the_requests_sizes(weight):
    runner = Runner(4)
    for _ in range(8):
        runner.add("long", weight=weight, max_tokens=100)
        runner.add("short", max_tokens=4)
    device_s = runner.run(20)
    assert device_s["long"] / device_s["short"] == pytest.approx(weight, rel=0.15)


def test_a_newcomer_gets_its_share_at_once_but_not_from_what_cannot_resume():
    runner = Runner(6)
    for tenant, expected in (("flood", {"flood": 6}), ("new", {"flood": 3, "new": 3})):
        for _ in range(10):
            runner.add(tenant, max_tokens=9)
        assert runner.fill() == expected
        runner.run(STEP_S)
    for request in runner.room.inside:
        request.can_resume = False
    assert runner.scheduler.displaced_by(runner.add("last", "priority"), runner.room) is None


def test_priority_has_slots_of_its_own_and_default_displaces_flex():
    runner = Runner(16)
    for tier in ("flex", "default"):
        for _ in range(20):
            runner.add(tier, tier)
        assert runner.fill() == {tier: 14}
    assert runner.scheduler.displaced_by(runner.add("priority", "priority"), runner.room) == []


@pytest.mark.parametrize("slots", [1, 4, 32])
def test_lower_tiers_keep_their_shares_under_endless_priority_work(slots):
    runner = Runner(slots)
    for tier in ("priority", "default", "flex") * (slots + 1):
        runner.add(tier, tier, max_tokens=50)
    shares = {tier: seconds / 40 for tier, seconds in runner.run(40).items()}
    assert shares == pytest.approx({"priority": 0.75, "default": 0.2, "flex": 0.05}, abs=0.015)


def test_a_tier_owes_nothing_for_time_that_nobody_else_wanted():
    runner = Runner(8)
    scheduler, long = runner.scheduler, runner.add("a", max_tokens=10**6)
    others = [runner.add("b", "priority", max_tokens=10**6) for _ in range(7)]
    runner.run(8)
    assert scheduler.is_guaranteed(long, runner.room)
    for other in others:
        scheduler.remove(other, False, runner.now_s)
    runner.run(10)
    assert scheduler.shares.owed_s["default"] > -STEP_S


def test_a_tier_that_waits_for_another_models_runner_is_given_the_device_in_the_end():
    runner = Runner(4)
    runner.add("a", "priority", max_tokens=10**6)
    runner.fill()
    waiting, ranks = runner.add("b"), []
    for _ in range(6):
        runner.scheduler.charge(TURN_S, [])
        ranks.append(runner.scheduler.rank(waiting))
    assert ranks == [1, 1, 1, 1, -1, -1]


def test_a_slow_start_does_not_use_up_the_turn_that_it_was_for():
    runner = Runner(4)
    scheduler, busy = runner.scheduler, runner.add("a", "priority", max_tokens=10**6)
    runner.fill()
    waiting = runner.add("b", max_tokens=10**6)
    while scheduler.rank(waiting) >= 0:
        scheduler.charge(1, [])
    scheduler.leave(busy, 0)
    scheduler.charge(2 * TURN_S, [waiting])
    scheduler.enter(waiting, Room(4, 1))
    while scheduler.rank(waiting) < 0:
        scheduler.commit(waiting, waiting.pending, [0], 0)
        scheduler.charge(1, [])
    assert waiting.output_tokens == TURN_S


def test_a_late_request_ages_and_is_served_under_endless_better_work():
    runner = Runner(2)
    for _ in range(8):
        runner.add("a", max_tokens=5, slo=Slo(deadline_ms=5000))
    late = runner.add("a", prompt_tokens=500, slo=Slo(deadline_ms=1))
    runner.run(4)
    assert len(runner.done) > 50 and late not in runner.done
    runner.run(2)
    assert late in runner.done


def test_prompts_and_kv_are_bounded():
    runner = Runner(16, kv_tokens=2 * MOST_UNREAD_TOKENS)
    first, second = (runner.add("a", prompt_tokens=MOST_UNREAD_TOKENS) for _ in range(2))
    assert runner.fill() == {"a": 1}
    first.computed = MOST_UNREAD_TOKENS
    assert runner.fill() == {"a": 2}
    assert runner.scheduler.displaced_by(runner.add("b", "priority"), runner.room) == [second]
