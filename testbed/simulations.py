"""The device simulator, with a scheduler that is told what a real one has to predict."""

from sublet.allocator.request import Request
from sublet.simulation.simulator import Simulation
from sublet.simulation.workload import WorkloadCall


class KnownLengths(Simulation):
    def request_for(self, call: WorkloadCall, generated: int = 0) -> Request:
        request = super().request_for(call, generated)
        request.known_length = call.output_tokens
        return request
