"""What this machine has, and what `sublet serve` would do with it. It needs no server."""

import multiprocessing
import os
import platform
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from sublet import system
from sublet.cli import options
from sublet.cli.options import Config
from sublet.cli.processes import topology
from sublet.errors import SubletError, Unavailable
from sublet.settings import Settings
from sublet_client.cli import output
from sublet_client.cli.options import Json
from sublet_client.cli.output import Record
from sublet_client.sizes import format_size

if TYPE_CHECKING:
    from sublet.engine.device import Device


Check = Annotated[bool, typer.Option("--check", help="Also prove each device on seeded models.")]


def doctor(
    device: options.Device = None,
    config: Config = None,
    check: Check = False,
    as_json: Json = False,
) -> None:
    """Show this machine's devices and their back ends (operator)."""
    settings = options.read_settings(config, device=device)
    slots = topology.plan(settings)
    machine = _machine()
    # A process has one GPU for life, so each device gets its own.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        workers = [pool.submit(_worker, slot, settings, check).result() for slot in slots]
    warning = topology.idle_gpus(slots, settings)
    if as_json:
        output.result(machine | {"workers": workers, "warning": warning}, as_json)
    else:
        lists = {name: ", ".join(machine[name]) for name in ("instruction_sets", "gpus")}
        speeds = {
            "bandwidth": f"{format_size(machine.pop('read_bytes_per_s'))}/s, measured",
            "arithmetic": f"{machine.pop('flops_per_s') / 1e9:.0f} GFLOP/s in float32, measured",
        }
        output.result(machine | lists | speeds, as_json)
        print()
        output.table(workers, ("name", "backend", "isa", "threads", "why"), as_json)
        if checks := [{"name": one["name"]} | row for one in workers for row in one["checks"]]:
            print()
            output.table(checks, ("name", "check", "result", "passed"), as_json)
        if warning:
            print(f"\n{warning}")
    if problems := [f"{one['name']}: {one['problem']}" for one in workers if one["problem"]]:
        raise Unavailable("\n".join(problems))


def _machine() -> Record:
    from sublet.cpu_backend import _native, machine

    flops_per_s, read_bytes_per_s = machine.measure()
    return {
        "cpu": machine.cpu_fact("model name") or platform.machine(),
        "cores": system.usable_cores(),
        "numa_nodes": len(system.numa_nodes()) or 1,
        "memory_bytes": system.usable_memory_bytes(),
        "instruction_sets": _native.instruction_sets(),
        "amx": machine.has_amx(),
        "gpus": system.gpus(),
        "read_bytes_per_s": round(read_bytes_per_s),
        "flops_per_s": round(flops_per_s),
    }


def _worker(slot: topology.Slot, settings: Settings, checks: bool) -> Record:
    """Opens the device as its worker would, so that what is missing shows now."""
    from sublet.vllm_backend.setup import Setup
    from sublet.worker.check import Finding, check
    from sublet.worker.devices import open_device

    if slot.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(slot.gpus)
    if slot.cores:
        system.pin(list(slot.cores))
    view: Record = {"name": slot.name, "backend": slot.device, "cores": slot.cores, "checks": []}
    view |= {"gpus": slot.gpus, "isa": None, "threads": None, "why": slot.why, "problem": None}
    threads = settings.threads or len(slot.cores) or None
    with tempfile.TemporaryDirectory() as data:
        own = msgspec.structs.replace(settings, device=slot.device, threads=threads, data=data)
        try:
            if slot.device == "vllm":
                Setup(own)  # finds the program and checks its flags, but starts no server
                skipped = Finding("answers and speed", "not checked on vLLM")
                return view | {"checks": [skipped._asdict()] if checks else []}
            device = open_device(own)
        except SubletError as error:
            return view | {"problem": error.message}
        findings = check(device, Path(data) / "artifacts") if checks else []
    view["checks"] = [finding._asdict() for finding in findings]
    if failed := [finding.check for finding in findings if finding.passed is False]:
        view["problem"] = f"It gives wrong answers ({'; '.join(failed)}). Do not serve on it."
    why = f"{slot.why}; {_cpu_choice(device, own)}" if slot.uses_host_memory else slot.why
    return view | {"backend": device.name, "isa": device.isa, "threads": device.threads, "why": why}


def _cpu_choice(device: "Device", settings: Settings) -> str:
    from sublet.cpu_backend.openvino.auto import AutoDevice

    if isinstance(device, AutoDevice):
        return device.explanation()
    if settings.device != "auto":
        return f"{device.name} was asked for"
    if settings.isa:
        return "native kernels, as SUBLET_ISA names an instruction set"
    return "native kernels, as this CPU has no AMX"
