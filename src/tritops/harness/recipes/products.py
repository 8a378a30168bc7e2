"""Matrix products. A shape is m, n and k."""

from typing import Any

from tritops.harness.recipe import Inputs, Shapes, recipe

MATRICES = Shapes(((130, 257, 65),), ((512, 513, 512), (2048, 2049, 2048), (8192, 50257, 768)))


@recipe("mm", "addmm", shapes=MATRICES)
def product(make: Inputs) -> dict[str, Any]:
    m, n, k = make.shape
    left = {"self": make.values(m, k)} if make.name == "mm" else {"self": make.values(n), "mat1": make.values(m, k)}
    return left | {"mat2": make.values(k, n)}
