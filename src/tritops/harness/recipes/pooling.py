"""Max pools."""

import torch

from tritops.harness.cases.recipe import Inputs, NamedArguments, Shapes, recipe
from tritops.harness.recipes.rows import IMAGES

VOLUMES = Shapes(((2, 3, 8, 28, 28), (2, 3, 9, 26, 27)), ((2, 4, 8, 8, 8), (8, 64, 32, 56, 56), (8, 64, 30, 55, 55)))
MAX_POOL2D = ("nn.functional.max_pool2d",)


@recipe("adaptive_max_pool3d", shapes=VOLUMES)
@recipe("adaptive_max_pool3d_backward", shapes=VOLUMES, unread=("self",))
@recipe("max_pool2d_with_indices", shapes=IMAGES, entries=MAX_POOL2D)
@recipe("max_pool2d_with_indices_backward", shapes=IMAGES, entries=MAX_POOL2D, unread=("self",))
def max_pool(make: Inputs) -> NamedArguments:
    x, aten = make.values(*make.shape), torch.ops.aten
    if "adaptive" in make.name:
        window: NamedArguments = {"output_size": [max(size // 4, 1) for size in make.shape[-3:]]}
        pooled, indices = aten.adaptive_max_pool3d(x, **window)
    else:
        window = {"kernel_size": [3, 3], "stride": [2, 2], "padding": [1, 1], "dilation": [1, 1]}
        pooled, indices = aten.max_pool2d_with_indices(x, **window)
    return window | {"self": x, "grad_output": pooled, "indices": indices}
