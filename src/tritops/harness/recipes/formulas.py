"""The rarer element-wise ops and activations."""

import torch

from tritops.harness.cases.recipe import Inputs, NamedArguments, Shapes, add, recipe

HALVED = Shapes(((3, 6), (72, 1024), (5, 18002)), ((32, 256), (4096, 2048), (16384, 8192)))

add("gcd", "gcd_", "lcm", "lcm_", dtypes=(torch.int32,))
add("angle", dtypes=(torch.float32,))
add("_prelu_kernel*", fit=lambda make: {"weight": make.terms(make.shape[0], 1)}, entries=("nn.functional.prelu",))
add("log_sigmoid_forward", entries=("nn.functional.logsigmoid",))
add("glu", shapes=HALVED)


def shift(make: Inputs) -> NamedArguments:
    return {"other": (make.indices(36, *make.shape) - 2).to(make.dtype)}


add("__*shift__", fit=shift, dtypes=(torch.int32,))


@recipe("logit", "logit_", "logit_backward")
def logit(make: Inputs) -> NamedArguments:
    return {"self": make.probabilities(*make.shape), "eps": 2.0**-6}


@recipe("addr", "addr_")
def addr(make: Inputs) -> NamedArguments:
    rows, columns = make.shape
    return {"vec1": make.terms(rows), "vec2": make.terms(columns), "beta": 0.5, "alpha": 2}


@recipe("log_sigmoid_backward", entries=("nn.functional.logsigmoid",), unread=("buffer",))
def log_sigmoid_backward(make: Inputs) -> NamedArguments:
    """The CPU reads the exponential from its buffer, which for a large input has underflowed."""
    x = 4 * make.terms(*make.shape)
    return {"self": x, "buffer": torch.ops.aten.log_sigmoid_forward(x)[1]}


@recipe("glu_*", shapes=HALVED)
def glu_derivative(make: Inputs) -> NamedArguments:
    x, half = make.terms(*make.shape), (make.shape[0], make.shape[1] // 2)
    halved = {name: make.values(*half) for name in ("grad_output", "glu", "grad_glu", "dgrad_glu")}
    return {"self": x, "x": x, **halved}


add("glu_jvp", fit=glu_derivative, shapes=HALVED, dtypes=(torch.float32,))  # The CPU has no half precision.
