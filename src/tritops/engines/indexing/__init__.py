"""Kernels that compute where to read or write: gathers, scatters, compaction, flips and triangles."""
