"""The two promises: programs written for a release keep working, and the files that it wrote open whole.

tests/stored holds the evidence from release 0.1.0, which is commit c9a3873. It is never edited: a failure here is
mended in the library, as a rule by an entry in tritops/aliases.py.
"""

from pathlib import Path

STORED = Path(__file__).parents[1] / "stored"
