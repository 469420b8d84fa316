"""Benchmarks and load generators. `python -m load.bench` runs them all, and `python -m load.NAME
--help` has the method of one.

rig/      what they share: clients, servers, inputs, baselines and rows
page/     what turns the saved rows into docs/benchmarks.md and its pages
results/  those rows: the last result of each part
users/    Locust files

The tests also use cluster.py, receipts.py, services.py and programs.py.
"""
