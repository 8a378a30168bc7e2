"""The ops that a backend leaves to its vendor, unless it has measured otherwise."""

# What a vendor's libraries of products, convolution and attention do. Ours have been timed against NVIDIA's alone.
LIBRARIES = (
    *"mm addmm addmm_ bmm baddbmm baddbmm_ mv addmv addmv_ dot vdot".split(),
    *"convolution convolution_backward scaled_dot_product_attention".split(),
)
# These go through Python, which costs a small call more than its kernels take.
SIZED_BY_DATA = ("nonzero", "masked_select", "_unique", "_unique2")
LEFT_TO_VENDOR = LIBRARIES + SIZED_BY_DATA
