"""Layers of networks, but for the norms: attention, convolution, pooling, dropout and losses."""
