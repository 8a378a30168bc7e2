"""`tritops.compat.install`: what imports find afterwards, and what frameworks conclude from it."""

import importlib
import importlib.util
import io
import sys
from types import SimpleNamespace

import pytest
import torch

import tritops
from tests.support import run_python
from tritops.compat import apex as our_apex
from tritops.compat import transformer_engine as our_engine

LIBRARIES = ["apex", "amp_C", "transformer_engine"]


@pytest.fixture(autouse=True)
def _forget_the_names():
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in LIBRARIES]:
        del sys.modules[name]


def test_the_usual_imports_find_ours():
    assert tritops.compat.install() == tritops.compat.install() == LIBRARIES
    import amp_C
    import apex.contrib.clip_grad
    from apex.multi_tensor_apply import multi_tensor_applier
    from apex.normalization.fused_layer_norm import FusedRMSNorm
    from apex.optimizers.fused_adam import FusedAdam
    from transformer_engine.pytorch.optimizers import FusedAdam as EngineAdam

    assert amp_C.multi_tensor_axpby is our_apex.multi_tensor_axpby and multi_tensor_applier.available
    assert apex.optimizers.FusedAdam is FusedAdam is our_apex.FusedAdam and EngineAdam is our_engine.FusedAdam
    assert apex.normalization.FusedRMSNorm is FusedRMSNorm is our_apex.FusedRMSNorm
    assert apex.contrib.clip_grad.clip_grad_norm_ is tritops.optim.clip_grad_norm_
    assert importlib.import_module("transformer_engine.pytorch.optimizers.fused_sgd").FusedSGD is our_engine.FusedSGD
    assert importlib.util.find_spec("apex").origin == "tritops.compat"
    torch.save(FusedRMSNorm(3), file := io.BytesIO())
    assert type(torch.load(io.BytesIO(file.getvalue()), weights_only=False)) is FusedRMSNorm


@pytest.mark.parametrize(
    "statement",
    [
        "import transformer_engine",
        "import transformer_engine.pytorch as te",
        "from transformer_engine.pytorch import Linear",
        "from transformer_engine.pytorch.tensor import QuantizedTensor",
        "import transformer_engine_torch",
        "from apex import amp",
        "from apex.contrib.layer_norm.layer_norm import FastLayerNormFN",
        "import apex.transformer",
        "import fused_weight_gradient_mlp_cuda",
    ],
)
def test_what_we_lack_stays_missing(statement):
    tritops.compat.install()
    with pytest.raises(ImportError):
        exec(statement)
    assert importlib.util.find_spec("transformer_engine") is None


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("imported", [False, True])
def test_a_real_install_is_left_alone(library, imported, tmp_path, monkeypatch):
    (tmp_path / library).mkdir()
    (tmp_path / library / "__init__.py").write_text("REAL = True")
    monkeypatch.syspath_prepend(tmp_path)
    if imported:
        importlib.import_module(library)
    assert tritops.compat.install() == [name for name in LIBRARIES if name != library]
    assert (library in sys.modules) == imported and importlib.import_module(library).REAL
    assert not [name for name in sys.modules if name.startswith(f"{library}.")]


def test_only_the_named_libraries_are_provided():
    with pytest.raises(ValueError, match="not for 'deepspeed'"):
        tritops.compat.install("apex", "deepspeed")
    assert tritops.compat.install("amp_C") == ["amp_C"] and importlib.util.find_spec("apex") is None


@pytest.mark.parametrize("known, expected", [(None, "0.0.0"), ("2.5", "2.5")])
def test_megatron_gets_a_version_to_compare_if_it_has_none(known, expected, monkeypatch):
    tritops.compat.install()
    monkeypatch.setitem(sys.modules, "megatron.core.utils", utils := SimpleNamespace(_te_version=known, PkgVersion=str))
    from transformer_engine.pytorch.optimizers import FusedAdam

    assert FusedAdam is our_engine.FusedAdam and utils._te_version == expected


def test_frameworks_see_no_transformer_engine(request):
    if not request.config.getoption("--full"):
        pytest.skip("needs --full")
    run_python("""
        import tritops
        tritops.compat.install()
        import accelerate.utils, peft.import_utils, transformers
        from lightning.fabric.plugins.precision.transformer_engine import _TRANSFORMER_ENGINE_AVAILABLE
        from megatron.core.extensions import transformer_engine
        from megatron.core.fusions import fused_layer_norm
        from megatron.core.models.gpt import gpt_layer_specs

        assert not accelerate.utils.is_transformer_engine_available() and not peft.import_utils.is_te_available()
        assert not _TRANSFORMER_ENGINE_AVAILABLE and not transformer_engine.HAVE_TE and not gpt_layer_specs.HAVE_TE
        assert fused_layer_norm.HAVE_FUSED_LAYER_NORM and not fused_layer_norm.HAVE_PERSIST_LAYER_NORM
        assert transformers.is_apex_available() and transformers.Trainer
    """)
