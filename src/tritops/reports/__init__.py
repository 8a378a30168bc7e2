"""Turns results into documents: reports, comparisons and the verdict on a change. Nothing here imports torch."""
