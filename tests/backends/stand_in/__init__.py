"""A vendor's whole stack without its chip: a PyTorch plugin, a driver library and Triton's driver.

Each can be set up only once in a process, so test_launchers.py runs each program of scenarios.py in a new one.
"""
