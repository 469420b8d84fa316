"""Workloads, traces, and the simulators that run the real scheduler on a model of a device."""
