"""vLLM's own steps cannot be seen, so they are worked out from what it returns in a while."""

from collections import Counter, defaultdict
from collections.abc import Collection

from sublet.allocator.prediction.latency import RequestWork
from sublet.allocator.request import Request
from sublet.allocator.residency.memory import Item
from sublet.engine.timeline import Timeline, Tokens

WINDOW_S = 0.05


class StepMeter:
    """Teaches each model's latency, and fills the timeline."""

    def __init__(self, timeline: Timeline, now_s: float) -> None:
        self._timeline = timeline
        self._since_s = now_s
        self._was_reading = False  # a prompt, when this window began
        self._tokens: dict[Request, Tokens] = {}
        self._work: defaultdict[Item, list[RequestWork]] = defaultdict(list)
        self._steps: Counter[Request] = Counter()

    def note(self, request: Request, start: int, generated: int) -> None:
        """Before the commit of its tokens from `start` on, and of so many new ones."""
        rows = request.total_tokens - start
        _, read, earlier = self._tokens.get(request, (request, 0, 0))
        self._tokens[request] = (
            request,
            read + rows * (not request.is_decoding),
            earlier + generated,
        )
        steps = max(1, generated)
        self._work[request.instance.runner].append(RequestWork(start, rows + steps - 1, steps))
        self._steps[request] += steps

    def review(self, now_s: float, inside: Collection[Request]) -> None:
        if inside and not (self._tokens and now_s >= self._since_s + WINDOW_S):
            return
        self._timeline.add("pass", self._since_s, now_s, self._tokens.values())
        # Nobody knows how much of a prompt was read in a window that has only a part of it.
        is_reading = any(not request.computed for request in inside)
        if not is_reading and not self._was_reading:
            self._teach(now_s - self._since_s)
        self._since_s, self._was_reading = now_s, is_reading
        self._tokens.clear()
        self._work.clear()
        self._steps.clear()

    def _teach(self, seconds: float) -> None:
        for runner, work in self._work.items():
            # A step gives each request one token, so the busiest one has seen them all.
            passes = max(n for r, n in self._steps.items() if r.instance.runner is runner)
            runner.timing.learn(runner.timing.counts(work)._replace(passes=passes), seconds)
