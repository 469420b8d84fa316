"""From a gateway's command to the scheduler's request, or to a refusal."""

import math

from sublet.allocator.cache.blocks import BLOCK_TOKENS
from sublet.allocator.request import Request
from sublet.allocator.residency.instances import Instance
from sublet.allocator.residency.memory import Caps, Memory
from sublet.errors import Forbidden, InvalidInput
from sublet.protocol.messages import Generate


def check_caps(command: Generate, instance: Instance) -> None:
    """Take the tenant's present allowance, which each command carries."""
    caps = (command.tenant.max_resident_bytes, command.tenant.max_isolated)
    instance.caps = Caps(*(math.inf if cap is None else cap for cap in caps))
    instance.keep_alive_s = command.target.keep_alive_s
    if not instance.caps.allow(instance.items):
        raise Forbidden(
            "This function alone is over your cap on resident bytes or on isolated instances. "
            "Ask the operator to raise it."
        )


def make_request(command: Generate, instance: Instance, max_tokens: int, now_s: float) -> Request:
    return Request(
        command.id,
        instance,
        tokens=command.prompt + command.generated,
        prompt_tokens=len(command.prompt),
        max_tokens=max_tokens,
        arrival_s=now_s - command.waited_s,
        tier=command.tier,
        slo=command.slo,
        workflow=command.workflow,
        known_length=None if command.end_tokens or command.stop else max_tokens,
        unscored_from=0 if command.score_prompt else None,
    )


def fit(command: Generate, instance: Instance, memory: Memory) -> int:
    """The most tokens to generate. A request that could never end, even alone, is refused."""
    # One without a limit makes do with what jobs have left, rather than wait for them.
    for memory_bytes in (memory.unreserved_bytes, memory.capacity_bytes):
        blocks = (memory_bytes - instance.size_bytes) // instance.runner.kv.block_bytes
        room_tokens = max(0, blocks * BLOCK_TOKENS)
        spare_tokens = room_tokens - len(command.prompt)
        can_go_on = command.open_ended and spare_tokens > len(command.generated)
        if command.max_tokens <= spare_tokens or can_go_on:
            return min(command.max_tokens, spare_tokens)
    raise InvalidInput(
        f"The worker's {memory_bytes / 1e6:,.0f} MB of memory have room for {room_tokens} tokens "
        "beside this model, and the prompt and the answer need more. Ask for fewer, or have the "
        "operator raise --memory.",
        code="context_length_exceeded",
    )
