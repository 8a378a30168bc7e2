"""Ops that copy, fill or rearrange elements and compute nothing from them."""
