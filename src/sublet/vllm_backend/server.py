"""One vLLM server: its processes, its folder, and the routes that manage it."""

import asyncio
import contextlib
import logging
import os
import re
import shutil
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import Path
from typing import Any

import httpx

from sublet.errors import InvalidInput, SubletError, Unavailable
from sublet.vllm_backend.completions import Chunk, read_chunks
from sublet.vllm_backend.setup import Setup

START_TIMEOUT_S = 1800.0
SILENCE_S = 300.0  # after which a server counts as hung
HEALTH_TIMEOUT_S = 10.0
POLL_S = 0.1
LOG_LINES = 300  # that go to our log when it fails
# Kills the whole group of processes once our end of the pipe closes, however we came to end.
TETHER = 'exec 3<&0; (read -r _ <&3; kill -s KILL 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
KV_TOKENS = re.compile(r"KV cache size: ([\d,]+) tokens")
NO_LORA = re.compile(r"(?:not support|Error:[^\n]*) LoRA")

log = logging.getLogger(__name__)


class Crashed(Exception):
    """The server has died or hung."""


class Failed(SubletError):
    """One request has, and the server goes on."""


class Server:
    def __init__(self, setup: Setup, folder: Path) -> None:
        self.folder, self.model_folder = folder, folder / "model"
        self.takes_adapters = False
        self.max_tokens = 0  # of a prompt and its answer
        self.kv_tokens: int | None = None
        self._setup = setup
        self._heard_s = 0.0
        self._managing = asyncio.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._reader: threading.Thread | None = None
        self._lines: deque[str] = deque(maxlen=LOG_LINES)
        # A socket's path may have only about a hundred characters.
        self._socket = min(str(folder / "api.sock"), os.path.relpath(folder / "api.sock"), key=len)
        transport = httpx.AsyncHTTPTransport(
            uds=self._socket, verify=False, limits=httpx.Limits(max_keepalive_connections=0)
        )
        self._http = httpx.AsyncClient(
            transport=transport, base_url="http://localhost", timeout=SILENCE_S, trust_env=False
        )

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def is_running(self) -> bool:
        """Without reaping it, so that the id of its group stays ours to kill."""
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        return self.pid is not None and os.waitid(os.P_PID, self.pid, flags) is None

    async def start(self, dtype: str, lora_modules: list[str]) -> None:
        """Only a start shows that vLLM has no LoRA for an architecture."""
        for modules in (lora_modules, []) if lora_modules else ([],):
            self.takes_adapters = bool(modules)
            self._spawn(self._setup.command(self.model_folder, self._socket, dtype, modules))
            if await self._comes_up():
                return
            await self._kill()
            if not NO_LORA.search("".join(self._lines)):
                break
        self.log_failure("did not start")
        raise Unavailable(
            "vLLM could not start this model. The server's log has the cause.", code="load_failed"
        )

    async def stop(self) -> None:
        await self._kill()
        await self._http.aclose()
        await asyncio.to_thread(shutil.rmtree, self.folder, ignore_errors=True)

    async def sleep(self) -> None:
        """Its weights move to the machine's memory, and its KV is dropped."""
        await self._post("/sleep?level=1")

    async def wake(self) -> None:
        await self._post("/wake_up")

    async def load_adapter(self, name: str) -> None:
        path = str(self.folder / name)
        await self._post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path})

    async def unload_adapter(self, name: str) -> None:
        await self._post("/v1/unload_lora_adapter", {"lora_name": name})
        shutil.rmtree(self.folder / name, ignore_errors=True)

    async def complete(self, body: dict[str, Any]) -> AsyncGenerator[Chunk, None]:
        """Closing the stream makes vLLM drop the request."""
        async with self._asking(), self._http.stream("POST", "/v1/completions", json=body) as reply:
            if reply.status_code == httpx.codes.BAD_REQUEST:
                await reply.aread()
                raise InvalidInput(f"vLLM refused this call: {reply.json()['error']['message']}")
            reply.raise_for_status()
            async for chunk in read_chunks(reply.aiter_bytes(), body):
                self._heard_s = time.monotonic()
                yield chunk

    def log_failure(self, what: str) -> None:
        log.error("vLLM %s. Its last output:\n%s", what, "".join(self._lines.copy()))

    async def _post(self, path: str, body: dict[str, str] | None = None) -> None:
        """One at a time, so that no adapter is loaded or unloaded while it goes to sleep."""
        async with self._managing, self._asking():
            if (reply := await self._http.post(path, json=body)).is_error:
                raise ValueError(f"{path}: {reply.text}")

    @contextlib.asynccontextmanager
    async def _asking(self) -> AsyncIterator[None]:
        """Tells a request that failed alone from a server that has."""
        try:
            yield
        except (httpx.HTTPError, ValueError) as error:
            is_silent = time.monotonic() - self._heard_s >= SILENCE_S
            if (isinstance(error, httpx.ReadTimeout) and is_silent) or not await self._is_healthy():
                raise Crashed from error
            log.error("A request to vLLM failed: %s", error)
            raise Failed("vLLM failed at this call. The server's log has the cause.") from None

    async def _is_healthy(self) -> bool:
        try:
            return (await self._http.get("/health", timeout=HEALTH_TIMEOUT_S)).is_success
        except httpx.HTTPError:
            return False

    async def _comes_up(self) -> bool:
        with contextlib.suppress(TimeoutError, httpx.HTTPError):
            async with asyncio.timeout(START_TIMEOUT_S):
                while self.is_running:
                    if await self._is_healthy():
                        models = (await self._http.get("/v1/models")).json()
                        self.max_tokens = models["data"][0]["max_model_len"]
                        return True
                    await asyncio.sleep(POLL_S)
        return False

    def _spawn(self, command: list[str]) -> None:
        Path(self._socket).unlink(missing_ok=True)
        self._lines.clear()
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", TETHER, "vllm", *command],
            env=self._setup.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        self._reader = threading.Thread(target=self._read, args=[self._process], daemon=True)
        self._reader.start()

    def _read(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout
        with process.stdout:
            for line in process.stdout:
                self._lines.append(line.decode(errors="replace"))
                if match := KV_TOKENS.search(self._lines[-1]):
                    self.kv_tokens = int(match[1].replace(",", ""))

    async def _kill(self) -> None:
        """It has nothing to save. Its output ends when the last of its processes has."""
        process, self._process = self._process, None
        if process and process.stdin and self._reader:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.stdin.close()
            await asyncio.to_thread(process.wait)
            await asyncio.to_thread(self._reader.join, HEALTH_TIMEOUT_S)
