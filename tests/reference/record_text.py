"""Records what transformers, timm and pycocoevalcap compute for the report and fusion tests.

Run `python -m tests.reference.record_text` in an environment with those and torch.
"""

import timm
import torch
import transformers as hf
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from safetensors.torch import save_file
from timm.models.resnet import Bottleneck

from tests.reference.inputs import SENTENCE, TOKEN_IDS, word_salads
from tests.reference.record import HERE, IMAGENET, rgb


def small_text_encoders():
    shape = {
        "vocab_size": 30,
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 24,
        "max_position_embeddings": 12,
    }
    clip = hf.CLIPTextConfig(bos_token_id=1, eos_token_id=2, **shape)
    for name, model in (
        ("small_bert", hf.BertModel(hf.BertConfig(**shape))),
        ("small_clip_text", hf.CLIPTextModel(clip)),
    ):
        for parameter in model.parameters():
            parameter.normal_(0, 0.4)
        model.eval().save_pretrained(HERE / name)
        yield name, model(torch.tensor([TOKEN_IDS])).last_hidden_state


def minilm():
    hub_id = "sentence-transformers/all-MiniLM-L6-v2"
    ids = hf.AutoTokenizer.from_pretrained(hub_id)(SENTENCE, return_tensors="pt")["input_ids"]
    yield "minilm.ids", ids
    yield "minilm", hf.AutoModel.from_pretrained(hub_id)(ids).last_hidden_state


def small_seresnext():
    model = timm.models.ResNet(
        Bottleneck,
        (1, 2, 1, 1),
        num_classes=0,
        cardinality=4,
        base_width=32,
        channels=(4, 4, 8, 8),
        block_args={"attn_layer": "se"},
    ).eval()
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5) if name.endswith(("var", "weight")) else tensor.normal_(
                0, 0.2
            )
    save_file(model.state_dict(), HERE / "small_seresnext.safetensors")
    yield "small_seresnext", model(rgb(64, IMAGENET))
    full = timm.create_model("seresnext101_32x4d", num_classes=0)
    yield "seresnext101.parameters", torch.tensor([sum(p.numel() for p in full.parameters())])


def caption_metrics():
    references, reports = (
        {at: [" ".join(w)] for at, w in enumerate(side)} for side in word_salads()
    )
    for name, metric in (("rouge_l", Rouge()), ("cider", Cider())):
        yield name, torch.tensor([metric.compute_score(references, reports)[0]])


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        outputs = [*small_text_encoders(), *minilm(), *small_seresnext(), *caption_metrics()]
    save_file({name: v.contiguous() for name, v in outputs}, HERE / "text_outputs.safetensors")
