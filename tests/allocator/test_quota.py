"""What one tenant can put in a worker's queue, and what is then left for others."""

import pytest

from sublet import limits
from sublet.allocator.quota import UNBUDGETED_BYTES
from sublet.allocator.request import Prompt
from sublet.errors import Overloaded
from sublet.simulation.simulator import Device, Simulation
from sublet.simulation.workload import WorkloadCall

MIB = limits.MIB


def queue(simulation, tenant="a", size_bytes=0, choices=1, tier="default"):
    sizes = {"prompt_tokens": 8, "output_tokens": 1, "max_tokens": 1}
    call = WorkloadCall(arrival_s=0, tenant=tenant, function="f", tier=tier, **sizes)
    prompt, requests = Prompt([0] * 8, size_bytes), []
    for _ in range(choices):
        requests.append(simulation.request_for(call))
        requests[-1].prompt = prompt
        simulation.scheduler.add(requests[-1], 1, 0)
    return requests


def test_a_tenants_batch_leaves_room_for_its_other_calls():
    simulation = Simulation(Device())
    for tier in ("flex", "default"):
        queue(simulation, choices=limits.MAX_QUEUED_PER_TENANT, tier=tier)
        with pytest.raises(Overloaded, match="1024 requests queued"):
            queue(simulation, tier=tier)


def test_a_prompt_counts_once_in_the_budget_until_its_last_choice_has_ended():
    simulation = Simulation(Device())
    for request in queue(simulation, size_bytes=UNBUDGETED_BYTES + 5 * MIB, choices=128):
        assert simulation.memory.reserved_bytes == 5 * MIB
        simulation.scheduler.remove(request, False, 0)
    assert simulation.memory.reserved_bytes == 0


@pytest.mark.parametrize(("spare_mib", "taken"), [(21, 13), (9000, 64)])
def test_large_prompts_stop_at_the_memory_or_the_limit_and_others_go_on(spare_mib, taken):
    device = Device()
    room_bytes = device.model_bytes + device.variant_bytes + spare_mib * MIB
    simulation = Simulation(device._replace(memory_bytes=room_bytes))
    for _ in range(taken):
        queue(simulation, size_bytes=4 * MIB)
    with pytest.raises(Overloaded, match="no memory for more of your prompts"):
        queue(simulation, size_bytes=4 * MIB)
    [quiet] = queue(simulation, "quiet", size_bytes=MIB)
    assert simulation.scheduler.kv.start(quiet, 0) is None
