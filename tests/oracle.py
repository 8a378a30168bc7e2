"""The harness's oracle, on the device that the tests use."""

import os
from unittest import mock

import torch
from support import ON_GPU, setting

from tritops.dispatch import switch
from tritops.harness import oracle
from tritops.harness.agreement import replicate, tensors_in
from tritops.runtime.registry import OPS


def check(overload, *args, real_tiles=False, **kwargs):
    """Under the Python executor the call is also replayed natively, and the two must agree bit for bit."""
    name = OPS[overload.name()].name
    outcome = oracle.check(setting(name, real_tiles=real_tiles), overload, (args, kwargs))
    races = ON_GPU and name.startswith(("scatter", "index_add", "index_put", "_index_put"))  # As PyTorch's do.
    if outcome == oracle.SERVED and os.environ.get("TRITOPS_NATIVE") == "0" and not races:
        results = []
        for native in "01":
            copies = replicate((args, kwargs))
            with mock.patch.dict(os.environ, TRITOPS_NATIVE=native), torch.random.fork_rng():
                with switch.applied(setting(name, real_tiles=real_tiles)):
                    results.append(tensors_in((oracle.attempt(overload, copies)[0], copies)))
        torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True, msg="the executors differ")
    return outcome


def watching(names):
    return oracle.Oracle(names, lambda overload, arguments: check(overload, *arguments[0], **arguments[1]))
