"""Whether our own engine could ever run a request: by its tenant's caps, and by the memory."""

import math

from sublet.allocator.residency.instances import Instance
from sublet.allocator.residency.memory import Caps, Memory
from sublet.engine.request_state import Arrival
from sublet.errors import Forbidden, InvalidInput
from sublet.protocol.requests import Generate, Input


def check_caps(input: Input, instance: Instance) -> None:
    """Take the tenant's present allowance, which each input carries."""
    caps = (input.tenant.max_resident_bytes, input.tenant.max_isolated)
    instance.caps = Caps(*(math.inf if cap is None else cap for cap in caps))
    instance.keep_alive_s = input.target.keep_alive_s
    if not instance.caps.allow(instance.items):
        raise Forbidden(
            "This function alone is over your cap on resident bytes or on isolated instances. "
            "Ask the operator to raise it."
        )


def fit(arrival: Arrival, instance: Instance, memory: Memory) -> int:
    """The most tokens to generate. A request that could never end, even alone, is refused."""
    input = arrival.input
    wanted, is_open = (
        (input.max_tokens, input.open_ended) if isinstance(input, Generate) else (0, False)
    )
    # One without a limit makes do with what jobs have left, rather than wait for them.
    for memory_bytes in (memory.unreserved_bytes, memory.capacity_bytes):
        blocks = (memory_bytes - instance.size_bytes) // instance.runner.kv.block_bytes
        room_tokens = instance.runner.kv.layout.room_tokens(blocks)
        spare_tokens = room_tokens - len(arrival.prompt.tokens)
        if wanted <= spare_tokens or (is_open and spare_tokens > len(arrival.offer.generated)):
            return min(wanted, spare_tokens)
    raise InvalidInput(
        f"The worker's {memory_bytes / 1e6:,.0f} MB of memory have room for {room_tokens} tokens "
        "beside this model, and the prompt and the answer need more. Ask for fewer, or have the "
        "operator raise --memory.",
        code="context_length_exceeded",
    )
