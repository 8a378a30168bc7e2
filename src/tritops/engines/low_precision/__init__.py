"""Numbers of 8 and 4 bits: the formats of fp8, and matrix products whose operands come with scales."""
