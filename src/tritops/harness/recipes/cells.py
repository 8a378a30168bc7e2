"""The steps of recurrent layers. A shape is that of the state."""

from tritops.harness.cases.recipe import Inputs, NamedArguments, Shapes, recipe

STATES = Shapes(((3, 5), (72, 512), (5, 9001)), ((32, 128), (256, 1024), (4096, 4096)))


@recipe("_thnn_fused_*", shapes=STATES)
def cell(make: Inputs) -> NamedArguments:
    rows, width = make.shape
    gates, saved = (4, 4) if "lstm" in make.name else (3, 5)
    return {
        **{name: make.terms(rows, gates * width) for name in ("input_gates", "hidden_gates")},
        **{name: make.terms(gates * width) for name in ("input_bias", "hidden_bias")},
        **{name: make.terms(rows, width) for name in ("hx", "cx", "cy", "grad_hy", "grad_cy")},
        "workspace": make.probabilities(rows, saved * width),
        "has_bias": True,
    }
