"""Replaying plans: the two executors, and the platforms on which they launch kernels."""
