"""How vLLM is started on this worker: its command, its flags and its GPUs."""

import argparse
import os
import shlex
import shutil
import sys
from pathlib import Path

from sublet import limits, system
from sublet.errors import InvalidInput, Unavailable
from sublet.settings import Settings

MODEL_NAME = "model"
# What a server takes of the machine's memory, besides its weights and, on a CPU, its KV.
PROCESS_BYTES = 2 * limits.GIB
CPU_KV_GIB = "2"
FLAGS = (
    *("--served-model-name", MODEL_NAME, "--load-format", "safetensors"),
    *("--max-model-len", "auto", "--generation-config", "vllm", "--scheduling-policy", "priority"),
    *("--max-logprobs", str(limits.MAX_TOP_LOGPROBS), "--structured-outputs-config.backend"),
    *("guidance", "--enable-prompt-tokens-details", "--disable-uvicorn-access-log"),
    "--disable-log-stats",
)
VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_NO_USAGE_STATS": "1",
}
# Its processes meet on loopback, unless the operator says otherwise.
DEFAULT_VARIABLES = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
OUR_FLAGS = ("--host", "--port", "--uds", "--api-key", "--trust-remote-code", "--served-model-name")


class Setup:
    def __init__(self, settings: Settings) -> None:
        self._command = _find_command(settings)
        self._flags, self.max_sequences, self.max_loras, self.max_rank = _read_flags(settings)
        self.gpus_bytes = _gpus_bytes()
        self.environment = DEFAULT_VARIABLES | {
            name: value for name, value in os.environ.items() if not _is_secret(name)
        }
        self.environment |= VARIABLES
        self.process_bytes = PROCESS_BYTES
        if self.gpus_bytes:
            self.environment["VLLM_SERVER_DEV_MODE"] = "1"  # which has the routes for sleep
        else:
            kv_gib = self.environment.setdefault("VLLM_CPU_KVCACHE_SPACE", CPU_KV_GIB)
            self.process_bytes += int(kv_gib) * limits.GIB

    def command(self, folder: Path, socket: str, dtype: str, lora_modules: list[str]) -> list[str]:
        """The operator's flags come last, so they win."""
        words = [*self._command, "serve", str(folder), "--uds", socket, *FLAGS]
        words += ["--max-num-seqs", str(self.max_sequences)]
        if lora_modules:
            words += ["--enable-lora", "--lora-target-modules", *lora_modules]
            words += ["--max-loras", str(self.max_loras)]
            words += ["--max-lora-rank", str(self.max_rank)]
        if self.gpus_bytes:
            words += ["--enable-sleep-mode", "--tensor-parallel-size", str(len(self.gpus_bytes))]
        else:
            words += ["--dtype", dtype]  # on a GPU, its adapters' kernels need 16 bits
        return words + self._flags


def _find_command(settings: Settings) -> list[str]:
    words = _split(settings.vllm_command or "", "SUBLET_VLLM_COMMAND")
    program, *arguments = words or [str(Path(sys.executable).with_name("vllm"))]
    if not (path := shutil.which(program)):
        raise Unavailable(
            f"--device vllm needs vLLM, and there is no program {program}. Install it in an "
            "environment of its own (`python3 -m venv /opt/vllm && /opt/vllm/bin/pip install "
            "vllm`), and set SUBLET_VLLM_COMMAND=/opt/vllm/bin/vllm."
        )
    return [path, *arguments]


def _read_flags(settings: Settings) -> tuple[list[str], int, int, int]:
    """Those for vLLM alone, and then the three that we must know too."""
    words = _split(settings.vllm_flags, "SUBLET_VLLM_FLAGS")
    if ours := [word for word in words if word.replace("_", "-").partition("=")[0] in OUR_FLAGS]:
        raise InvalidInput(f"SUBLET_VLLM_FLAGS may not have {ours[0]}.")
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for flag, default in (("max-num-seqs", 64), ("max-loras", 8), ("max-lora-rank", 64)):
        parser.add_argument(f"--{flag}", f"--{flag.replace('-', '_')}", type=int, default=default)
    try:
        known, others = parser.parse_known_args(words)
    except argparse.ArgumentError as error:
        raise InvalidInput(f"SUBLET_VLLM_FLAGS: {error}.") from None
    return others, known.max_num_seqs, known.max_loras, known.max_lora_rank


def _split(text: str, variable: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InvalidInput(f"{variable}: {error}.") from None


def _gpus_bytes() -> list[int]:
    """The memory of each of this worker's GPUs. With none, vLLM runs on the CPU."""
    sizes_bytes = [size_bytes for _, size_bytes in system.driver_gpus()]
    if named := system.gpus()[len(sizes_bytes) :]:
        raise Unavailable(
            f"CUDA_VISIBLE_DEVICES names the GPU {named[0]}, which NVIDIA's driver does not show. "
            f"Check the name, and that {system.CUDA_DRIVER} is on LD_LIBRARY_PATH."
        )
    return sizes_bytes


def _is_secret(variable: str) -> bool:
    """A cluster's worker holds the credentials of its stores. With a key, vLLM would refuse us."""
    return variable.startswith(("SUBLET_", "AWS_", "HF_TOKEN", "VLLM_API_KEY"))
