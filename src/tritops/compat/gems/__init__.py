"""FlagGems' fused and directly called ops, under its own spellings."""
