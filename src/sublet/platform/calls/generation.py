"""One call's outputs, as one unbroken sequence however many workers had a part in it."""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from sublet.errors import SubletError
from sublet.protocol.messages import Failure, Finish, Generate, Output


class Generation:
    """The outputs are buffered here, so no client slows a worker."""

    def __init__(self, ids: list[str], cancel: Callable[[list[str]], None]) -> None:
        self.worker = ""  # the last to serve it
        self._unfinished = set(ids)
        self._cancel = cancel
        self._outputs: list[Output] = []
        self._arrived = asyncio.Event()

    async def next(self) -> list[Output]:
        """Whatever has arrived since the last time, once there is any."""
        assert self._unfinished or self._outputs, "every request has had its Finish"
        await self._arrived.wait()
        self._arrived.clear()
        outputs, self._outputs = self._outputs, []
        return outputs

    def cancel(self) -> None:
        if self._unfinished:
            self._cancel(list(self._unfinished))

    def deliver(self, output: Output) -> None:
        if output.finish:
            self._unfinished.remove(output.id)
        self._outputs.append(output)
        self._arrived.set()


class Delivery:
    """What one request has delivered. Work that a worker repeats to get there is not counted."""

    def __init__(self, command: Generate) -> None:
        self.tokens: list[int] = []
        self._command = command
        self._cached_tokens: int | None = None  # once it has started
        self._is_late = self._has_moved = False

    def command(self) -> Generate:
        """For a worker to go on from here."""
        if self._cached_tokens is None:
            return self._command
        self._has_moved = True
        return replace(self._command, generated=list(self.tokens), score_prompt=False)

    def take(self, output: Output) -> Output:
        if output.token is not None:
            self.tokens.append(output.token)
        self._is_late |= output.is_late
        if output.start and self._cached_tokens is None:
            self._cached_tokens = output.cached_tokens
        else:
            output.start = None
        if output.finish and self._cached_tokens is not None:
            if output.finish.input_tokens and not self._has_moved:
                self._cached_tokens = output.finish.cached_tokens  # vLLM knows only at the end
            output.finish = replace(
                output.finish,
                input_tokens=len(self._command.prompt),
                cached_tokens=self._cached_tokens,
                output_tokens=len(self.tokens),
                slo_met=output.finish.slo_met and not self._is_late,
            )
        return output

    def end(self, error: SubletError | None = None) -> Output:
        """The last output of one that is on no worker: cancelled, or failed."""
        finish = Finish("error", failure=Failure.of(error)) if error else Finish("cancelled")
        return Output(id=self._command.id, finish=finish)
