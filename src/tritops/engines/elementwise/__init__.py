"""Kernels in which each result depends on at most one element of each input: formulas, lists, joins and ranges."""
