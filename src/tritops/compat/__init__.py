"""Other libraries' spellings, so that code written for them works by changing its import."""

from tritops.compat import apex, flag_gems, transformer_engine

__all__ = ["apex", "flag_gems", "transformer_engine"]
