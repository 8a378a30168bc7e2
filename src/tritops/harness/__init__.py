"""Checks, times, profiles and tunes ops. The tests and the `tritops` command share it."""
