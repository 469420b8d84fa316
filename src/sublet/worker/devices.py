"""The back end for a worker's device. One that is missing is an error, never a fallback."""

from pathlib import Path

from sublet import system
from sublet.cpu_backend import machine
from sublet.cpu_backend.device import CpuDevice
from sublet.cpu_backend.openvino.auto import AutoDevice
from sublet.cpu_backend.openvino.device import OpenVinoDevice
from sublet.engine.device import Device
from sublet.gpu_backend.probe import find_gpu
from sublet.settings import Settings


def open_device(settings: Settings) -> Device:
    """`auto` is the choice among the CPU's back ends: each GPU has a worker that is told `cuda`."""
    isa, threads, folder = settings.isa, settings.threads, Path(settings.data)
    if settings.device == "cuda":
        gpu = find_gpu()
        from sublet.gpu_backend.device import CudaDevice  # here, as it imports torch

        return CudaDevice(gpu, threads or system.usable_cores())
    if settings.device == "openvino":
        return OpenVinoDevice(isa, threads, folder)
    if settings.device == "auto" and isa is None and machine.has_amx():
        return AutoDevice(threads, folder, settings.memory_bytes)
    return CpuDevice(isa, threads)
