"""Twenty small models with random weights. Each builder returns a model and a function from it to a loss.

A GPU compiles kernels for each distinct layer, so the models share their widths where they can.
"""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import DEVICE, randn, tensor

WIDTH, CLASSES, WORDS = 32, 5, 67
ENCODER = {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
TRAINEES = {}


def trainee(build):
    TRAINEES[build.__name__] = build
    return build


def integers(below, *shape):
    return torch.randint(1, below, shape, device=DEVICE)


def from_transformers(class_name, batch, **options):
    kind = getattr(pytest.importorskip("transformers"), class_name)
    return kind(kind.config_class(**options)), lambda model: model(**batch).loss


def classifier(model, *shape):
    inputs, labels = randn(2, 3, *shape), integers(CLASSES, 2)
    return model, lambda model: F.cross_entropy(model(inputs), labels, label_smoothing=0.1)


def text_model(model_type):
    pytest.importorskip("transformers")
    from tests.patching import architectures

    model, batch = architectures.build(model_type)
    return model, lambda model: model(**batch).loss


TRAINEES |= {
    model_type: functools.partial(text_model, model_type)
    for model_type in ("llama", "gpt2", "bert", "deberta-v2", "t5", "mixtral")
}


@trainee
def mamba2():
    tokens = integers(WORDS, 2, 11)
    sizes = {"hidden_size": WIDTH, "num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 1, "chunk_size": 8}
    batch = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    return from_transformers("Mamba2ForCausalLM", batch, vocab_size=WORDS, num_hidden_layers=1, **sizes)


@trainee
def wav2vec2_with_ctc():
    heard = torch.arange(96, device=DEVICE) < tensor([[96], [80]])
    labels = tensor([[3, 3, 7, 1], [5, 2, -100, -100]], torch.int64)
    batch = {"input_values": randn(2, 96), "attention_mask": heard.long(), "labels": labels}
    features = {"conv_dim": (WIDTH, WIDTH), "conv_kernel": (3, 3), "conv_stride": (2, 2), "mask_time_length": 2}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    return from_transformers("Wav2Vec2ForCTC", batch, layerdrop=0.0, **ENCODER, **features, **positions)


@trainee
def whisper():
    batch = {"input_features": randn(2, WIDTH, 22), "labels": integers(WORDS, 2, 11), "use_cache": False}
    stack = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    stacks = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in stack.items()}
    tokens = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
    sizes = {"vocab_size": WORDS, "d_model": WIDTH, "num_mel_bins": WIDTH, "max_source_positions": 11}
    return from_transformers("WhisperForConditionalGeneration", batch, **stacks, **tokens, **sizes)


@trainee
def clip():
    batch = {"input_ids": integers(WORDS, 2, 11), "pixel_values": randn(2, 3, 16, 16), "return_loss": True}
    text = ENCODER | {"vocab_size": WORDS, "bos_token_id": 0, "eos_token_id": 1}
    vision = ENCODER | {"image_size": 16, "patch_size": 4}
    return from_transformers("CLIPModel", batch, text_config=text, vision_config=vision, projection_dim=WIDTH)


@trainee
def segformer():
    batch = {"pixel_values": randn(2, 3, 16, 16), "labels": integers(CLASSES, 2, 16, 16)}
    stages = {"depths": [1, 1], "hidden_sizes": [WIDTH] * 2, "num_attention_heads": [2, 2], "mlp_ratios": [1, 1]}
    stages |= {"num_encoder_blocks": 2, "patch_sizes": [3, 3], "strides": [2, 2], "sr_ratios": [2, 1]}
    head = {"decoder_hidden_size": WIDTH, "num_labels": CLASSES}
    return from_transformers("SegformerForSemanticSegmentation", batch, **stages, **head)


@trainee
def videomae():
    hidden = (torch.arange(8, device=DEVICE) % 2 == 0).repeat(2, 1)
    batch = {"pixel_values": randn(2, 4, 3, 8, 8), "bool_masked_pos": hidden}
    decoder = {f"decoder_{name}": size for name, size in ENCODER.items()}
    return from_transformers(
        "VideoMAEForPreTraining", batch, image_size=8, patch_size=4, num_frames=4, **ENCODER, **decoder
    )


def torchvision_models(family=""):
    return pytest.importorskip(f"torchvision.models.{family}".removesuffix("."))


def backbone():
    """One map of features, at a quarter of the image's size."""
    layers = nn.Sequential(nn.Conv2d(3, WIDTH, 4, 4), nn.BatchNorm2d(WIDTH), nn.ReLU())
    layers.out_channels = WIDTH
    return layers


def detector(kind, **options):
    anchors = torchvision_models("detection.anchor_utils").AnchorGenerator(((8,),), ((0.5, 1.0),))
    options["rpn_anchor_generator" if "mask_head" in options else "anchor_generator"] = anchors
    images = [randn(3, 12, 12).sigmoid() for _ in range(2)]
    boxes, masks = tensor([[1, 1, 7, 8], [4, 3, 11, 10]]), (randn(2, 12, 12) > 0).to(torch.uint8)
    targets = [{"boxes": boxes, "labels": integers(CLASSES, 2), "masks": masks} for _ in images]
    model = kind(backbone(), min_size=16, max_size=16, size_divisible=16, **options)
    return model, lambda model: sum(model(images, targets).values())


@trainee
def resnet():
    """torchvision's stem and head, around one block."""
    models = torchvision_models("resnet")
    model = models.ResNet(models.BasicBlock, [1, 1, 1, 1])
    model.layer2, model.layer3, model.layer4 = nn.Identity(), nn.Identity(), nn.Identity()
    model.fc = nn.Linear(64, CLASSES)
    return classifier(model, 16, 16)


@trainee
def retinanet():
    models = torchvision_models("detection.retinanet")
    return detector(models.RetinaNet, num_classes=CLASSES)


@trainee
def mask_rcnn():
    """There are fewer boxes than its samplers may take, so their random order does not change the loss."""
    boxes, masks = torchvision_models("detection.faster_rcnn"), torchvision_models("detection.mask_rcnn")
    pool = pytest.importorskip("torchvision.ops").MultiScaleRoIAlign(["0"], 2, 2)
    return detector(
        masks.MaskRCNN,
        rpn_post_nms_top_n_train=6,
        box_roi_pool=pool,
        box_head=boxes.TwoMLPHead(WIDTH * 4, WIDTH),
        box_predictor=boxes.FastRCNNPredictor(WIDTH, CLASSES),
        mask_roi_pool=pool,
        mask_head=masks.MaskRCNNHeads(WIDTH, [WIDTH], 1),
        mask_predictor=masks.MaskRCNNPredictor(WIDTH, WIDTH, CLASSES),
    )


@trainee
def deeplabv3():
    models = torchvision_models("segmentation.deeplabv3")
    features = torchvision_models("_utils").IntermediateLayerGetter(backbone(), {"2": "out"})
    head = nn.Sequential(models.ASPP(WIDTH, [2], WIDTH), nn.Conv2d(WIDTH, CLASSES, 1))
    images, labels = randn(2, 3, 16, 16), integers(CLASSES, 2, 16, 16)
    return models.DeepLabV3(features, head), lambda model: F.cross_entropy(model(images)["out"], labels)


@trainee
def r2plus1d():
    """torchvision's stem and head, around one block."""
    models = torchvision_models("video.resnet")
    model = models.VideoResNet(models.BasicBlock, [models.Conv2Plus1D] * 4, [1] * 4, models.R2Plus1dStem)
    model.layer2, model.layer3, model.layer4 = nn.Identity(), nn.Identity(), nn.Identity()
    model.fc = nn.Linear(64, CLASSES)
    return classifier(model, 2, 8, 8)


@trainee
def efficientnet():
    models = pytest.importorskip("timm.models.efficientnet")
    blocks = models.decode_arch_def([["ir_r2_k3_s1_e1_c32_se0.25"]])
    options = {"num_features": WIDTH, "act_layer": nn.SiLU, "drop_rate": 0.1, "drop_path_rate": 0.1}
    return classifier(models.EfficientNet(blocks, CLASSES, **options), 8, 8)


def from_timm(name, **options):
    model = pytest.importorskip("timm").create_model(name, num_classes=CLASSES, drop_path_rate=0.1, **options)
    return classifier(model, 16, 16)


@trainee
def convnextv2():
    return from_timm("convnextv2_atto", depths=(1, 1, 1, 1), dims=(WIDTH,) * 4, patch_size=2, output_stride=8)


@trainee
def swin():
    sizes = {"img_size": 16, "patch_size": 2, "window_size": 4, "embed_dim": WIDTH, "mlp_ratio": 1.5}
    return from_timm("swin_tiny_patch4_window7_224", depths=(2,), num_heads=(2,), **sizes)
