"""Matrix products, of matrices in memory and of the implicit ones of a convolution."""
