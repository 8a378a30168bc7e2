"""Other libraries' spellings, so that code written for them works by changing its import."""

from tritops.compat import apex, transformer_engine

__all__ = ["apex", "transformer_engine"]
