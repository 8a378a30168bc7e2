"""Whole programs whose shapes change at every step, and the way that they are timed."""
