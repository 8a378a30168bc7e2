"""From a kernel to code for a device: variants, limits, tuned settings and compiling in the background."""
