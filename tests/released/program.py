"""The program whose calls tests/stored records. Given a path, it logs them there as FlagGems does."""

import contextlib
import sys

import torch

from tritops.compat import flag_gems

x, pair = torch.tensor([[1.0, -2.0], [3.0, 4.0]]), torch.tensor([1j, 2j], dtype=torch.complex32)
with flag_gems.use_gems(record=True, path=sys.argv[1]) if sys.argv[1:] else contextlib.nullcontext():
    torch.softmax(x + x + x, 1)
    torch.neg(x)
    torch.neg(pair)  # Handed back.
