"""Flash attention: softmax(scale * Q K' + mask) V, one tile of scores at a time, in memory linear in the sequence.

`flash` plans the launches, and `flash_forward` and `flash_backward` hold the kernels. `survey` is a first pass over a
mask. `decode` has the plan and the kernels for one generated token. `varlen` plans attention over packed
sequences and paged caches, whose kernels are in `varlen_forward` and `varlen_backward`, and `cache_write` fills such a
cache. The rest is what kernels share.
"""
