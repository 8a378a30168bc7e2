"""Indexing and tiling. An op brings its formula to one of these, and never launches by itself."""
