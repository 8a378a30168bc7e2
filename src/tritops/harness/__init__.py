"""Judges ops: conformance, benchmarks, tuning and reports. The tests and the `tritops` command share it."""
