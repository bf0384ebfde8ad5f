"""Records what transformers and timm compute, so that the tests need neither.

Run `python -m tests.reference.record` in an environment with torch, transformers and timm.
"""

from pathlib import Path

import timm
import torch
import transformers as hf
from safetensors.torch import save_file

from tests.reference.inputs import VGG_DEPTHS, grey_image, vgg_tensors

HERE = Path(__file__).parent
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SYMMETRIC = (0.5,) * 3, (0.5,) * 3


def rgb(size, normalisation):
    mean, std = (torch.tensor(values).view(1, 3, 1, 1) for values in normalisation)
    return (torch.from_numpy(grey_image(size)).permute(0, 3, 1, 2) / 2 + 0.5 - mean) / std


def pretrained():
    for name, hub_id, normalisation in (
        ("vit_b16", "google/vit-base-patch16-224", SYMMETRIC),
        ("dinov2_s", "facebook/dinov2-small", IMAGENET),
    ):
        model = hf.AutoModel.from_pretrained(hub_id, attn_implementation="eager")
        result = model(rgb(224, normalisation), output_attentions=True)
        yield name, result.last_hidden_state[:, 0]
        yield f"{name}.attention", result.attentions[-1][:, :, 0, 1:].mean(dim=1)
    for name, hub_id, normalisation in (
        ("densenet121", "densenet121.tv_in1k", IMAGENET),
        ("resnet18", "resnet18.tv_in1k", IMAGENET),
        ("resnet50", "resnet50.a1_in1k", IMAGENET),
        ("inception_v3", "inception_v3.tv_in1k", SYMMETRIC),
    ):
        model = timm.create_model(hub_id, pretrained=True, num_classes=0).eval()
        yield name, model(rgb(224, normalisation))


def random_vggs():
    for name in VGG_DEPTHS:
        features = timm.create_model(name).features
        tensors = vgg_tensors(name).items()
        features.load_state_dict({k.removeprefix("features."): torch.tensor(v) for k, v in tensors})
        yield name, features(rgb(64, IMAGENET)).mean(dim=(2, 3))


def small_vits():
    shape = {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "patch_size": 4,
        "image_size": 16,
    }
    for name, model, size in (
        ("small_vit", hf.ViTModel(hf.ViTConfig(intermediate_size=24, **shape)), 16),
        ("small_dinov2", hf.Dinov2Model(hf.Dinov2Config(**shape)), 24),
        ("small_clip", hf.CLIPVisionModel(hf.CLIPVisionConfig(intermediate_size=24, **shape)), 16),
    ):
        for parameter in model.parameters():
            parameter.normal_(0, 0.4)
        model.eval().save_pretrained(HERE / name)
        tokens = model(rgb(size, SYMMETRIC)).last_hidden_state
        if name == "small_clip":
            tokens = getattr(model, "vision_model", model).post_layernorm(tokens)
        yield name, tokens


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        outputs = [*pretrained(), *random_vggs(), *small_vits()]
    save_file({name: value.contiguous() for name, value in outputs}, HERE / "outputs.safetensors")
