"""The harness's oracle, on the device that the tests use."""

import collections
import functools
import os
from unittest import mock

import torch

from tests.support import ON_GPU, setting
from tritops.dispatch import python_route, switch
from tritops.harness.conformance import oracle
from tritops.harness.conformance.agreement import replicate, tensors_in
from tritops.runtime.registry import OPS


def executing(name, native, real_tiles=False):
    with mock.patch.dict(os.environ, TRITOPS_NATIVE=str(int(native))):
        chosen = setting(name, real_tiles=real_tiles)
    assert (chosen.install is not python_route.install) == native, "the other executor stands in"
    return chosen


def check(overload, *args, real_tiles=False, **kwargs):
    """Under the Python executor the call is also replayed natively, and the two must agree bit for bit."""
    name = OPS[overload.name()].name
    outcome = oracle.check(setting(name, real_tiles=real_tiles), overload, (args, kwargs))
    races = ON_GPU and name.startswith(("scatter", "index_add", "index_put", "_index_put"))  # As PyTorch's do.
    if outcome == oracle.SERVED and os.environ.get("TRITOPS_NATIVE") == "0" and not races:
        results = []
        for native in (False, True):
            copies = replicate((args, kwargs))
            with torch.random.fork_rng(), switch.applied(executing(name, native, real_tiles)):
                results.append(tensors_in((oracle.attempt(overload, copies)[0], copies)))
        torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True, msg="the executors differ")
    return outcome


def watching(names):
    """The executors take turns at each overload's calls, in an order with no period that the samples could share."""
    turns, settings = collections.Counter(), functools.cache(executing)

    def by_turns(overload, arguments):
        if os.environ.get("TRITOPS_NATIVE") == "0":
            return check(overload, *arguments[0], **arguments[1])
        native = turns[overload.name()].bit_count() % 2 == 0
        turns[overload.name()] += 1
        return oracle.check(settings(OPS[overload.name()].name, native), overload, arguments)

    return oracle.Oracle(names, by_turns)
