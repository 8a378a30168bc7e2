"""A backend with faults in it, which test_command.py installs through an entry point."""

import dataclasses
import os
import time

import torch

from tritops import backends
from tritops.engines.elementwise import pointwise


def wrong(generic, plan, x):
    """Past five elements, the last result is 7."""
    result = generic(plan, x)
    if result.numel > 5:
        pointwise.fill(plan, result.view((1,), (1,), result.extent - 1), 7)
    return result


HOST = (backends.nvidia if torch.cuda.is_available() else backends.interpreter).BACKEND
FAULTS = {"tanh": [wrong], "cos": [lambda *_: os.abort()], "sin": [lambda *_: time.sleep(600)]}
PLANTED = dataclasses.replace(HOST, name="planted", specialised=FAULTS, automatic=False)
