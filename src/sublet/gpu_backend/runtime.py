"""A GPU's streams, and the copies to and from it.

All computing, and every allocation that outlives a copy, is on the default stream, which is the
same on every thread. A side stream only copies. It waits for the default stream first, as torch
hands out memory that kernels in that queue may still use.
"""

import contextlib
import itertools
import mmap
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton  # type: ignore[import-untyped]
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from sublet.engine.step import Pass

UPLOAD_CHUNK_BYTES = 16 << 20
MOST_UNUSED_BYTES = 1 << 30  # that torch may keep from the driver, once KV has shrunk
PROGRAMS_PER_PROCESSOR = 8  # that a launch should have, to hide the memory's latency
BLOCKS_AHEAD = 2  # of the decoder, that the host may have queued


class Runtime:
    def __init__(self, is_real: bool) -> None:
        self.is_real = is_real
        self.device = torch.device("cuda", 0) if self.is_real else torch.device("cpu")
        self._api: Any = torch.cuda if self.is_real else torch.cpu
        self.compute = self._api.current_stream()
        self.loads, self.swaps, self._captures = (self._api.Stream() for _ in range(3))
        processors = torch.cuda.get_device_properties(0).multi_processor_count if is_real else 0
        self.programs = PROGRAMS_PER_PROCESSOR * processors
        # The numbers by which the tables of all variants name params, and kinds of jobs.
        self.numbers = defaultdict[str, int](itertools.count().__next__)
        self.kinds = defaultdict[Hashable, int](itertools.count(1).__next__)
        self._capturing = threading.RLock()  # nothing may wait for the whole GPU meanwhile
        self._first_graph: Any = None
        self._compiled: set[Hashable] = set()
        self._compiling = threading.Lock()

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def pinned(self, *shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=self.is_real)

    def pinned_while_held(self, size_bytes: int) -> Tensor:
        """Torch would keep its own pinned memory for good."""

        def call(name: str, *arguments: int) -> None:
            with self._capturing:
                self._api.check_error(getattr(self._api.cudart(), name)(address, *arguments))

        def unpin(_: mmap.mmap) -> None:
            call("cudaHostUnregister")

        memory = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
        data = torch.frombuffer(memory, dtype=torch.uint8)
        address = data.data_ptr()
        if self.is_real:
            call("cudaHostRegister", size_bytes, 0)
            weakref.finalize(data, unpin, memory).atexit = False
        return data

    def send(self, values: ArrayLike, dtype: type = np.int64) -> Tensor:
        """A pass's small table, with no wait. A copy from unpinned memory would drain the queue."""
        host = torch.from_numpy(np.array(values, dtype))
        return host.pin_memory().to(self.device, non_blocking=True) if self.is_real else host

    def upload(self, values: NDArray[Any]) -> Tensor:
        """Weights, as bytes, beside the running pass. They are whole when this returns."""
        source = values.view(np.uint8)
        data = self.empty(len(source), dtype=torch.uint8)
        staging = self.pinned(min(len(source), UPLOAD_CHUNK_BYTES))
        with self.beside(self.loads):
            for at in range(0, len(source), UPLOAD_CHUNK_BYTES):
                chunk = source[at : at + UPLOAD_CHUNK_BYTES]
                staging.numpy()[: len(chunk)] = chunk
                data[at : at + len(chunk)].copy_(staging[: len(chunk)])
        return data

    def fetch(self, x: Tensor) -> NDArray[Any]:
        """Waits for all that is queued, even if `x` is empty."""
        host = self.pinned(*x.shape, dtype=x.dtype).copy_(x, non_blocking=True)
        self.mark(self.compute).synchronize()
        return host.numpy()

    @contextlib.contextmanager
    def beside(self, stream: Any) -> Iterator[None]:
        stream.wait_stream(self.compute)
        with self._api.stream(stream):
            yield

    def mark(self, stream: Any) -> Any:
        event = self._api.Event()
        event.record(stream)
        return event

    def multiply(self, x: Tensor, weights: Tensor) -> Tensor:
        """Of bfloat16, in float32. Torch has that only for CUDA."""
        if self.is_real:
            return torch.mm(x, weights, out_dtype=torch.float32)
        return x.float() @ weights.float()

    def paced(self, blocks: Pass[Tensor], resume: Callable[[], None]) -> Pass[Tensor]:
        """A host far ahead would park a pass that the GPU goes on computing."""
        queued = deque[Any]()
        while True:
            try:
                next(blocks)
            except StopIteration as end:
                logits: Tensor = end.value
                return logits
            queued.append(self.mark(self.compute))
            if len(queued) >= BLOCKS_AHEAD:
                queued.popleft().synchronize()
            yield
            resume()

    def capture(self, launch: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Gives what replays these launches at the same addresses. All graphs share memory."""
        if not self.is_real:
            return launch
        graph, pool = torch.cuda.CUDAGraph(), self._first_graph and self._first_graph.pool()
        self.trim()  # a capture cannot use what torch has kept, or make it give that back
        # A capture may not make the handle. But it must make its own stream's workspace, in the
        # graphs' memory: torch frees that with any graph, while the others still point at it.
        torch.cuda.current_blas_handle()  # type: ignore[no-untyped-call]
        with self._capturing, torch.cuda.stream(self._captures):
            graph.capture_begin(pool, "relaxed")  # loaders and the copier go on
            try:
                out = launch()
            finally:
                graph.capture_end()
        self._first_graph = self._first_graph or graph  # the memory goes with its last graph
        # If it kept `out`, each graph would hold logits of its own.
        unowned = SimpleNamespace(__cuda_array_interface__=out.__cuda_array_interface__)
        view = torch.as_tensor(unowned, device=self.device)

        def replay() -> Tensor:
            graph.replay()
            return view.clone()

        return replay

    def check(self) -> None:
        """CUDA fails every call after a fault, and only a new process cures that."""
        try:
            self.mark(self.compute).query()
        except torch.AcceleratorError as error:
            raise SystemExit(f"The GPU has failed: {error}") from error

    def compile(self, key: Hashable, launch_nothing: Callable[[], object]) -> None:
        """Have Triton compile on a loader's thread, so that no step waits for it."""
        if not triton.knobs.runtime.interpret and key not in self._compiled:
            with self._compiling:
                launch_nothing()
                self._compiled.add(key)

    def trim(self) -> None:
        """Torch reuses freed memory for anything. Giving it to the driver drains the queue."""
        if self.is_real:
            unused_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            if unused_bytes > MOST_UNUSED_BYTES:
                torch.cuda.empty_cache()
