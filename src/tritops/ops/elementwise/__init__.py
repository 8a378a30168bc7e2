"""Ops that are a formula of each element."""
