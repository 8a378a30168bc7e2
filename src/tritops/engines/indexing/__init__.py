"""Kernels that compute where to read or write: gathers, scatters, compaction, padding, flips and triangles."""
