"""Records a small CLIP with random weights, and the cosines that transformers computes with it.

Run `python -m tests.reference.record_contrast` in an environment with torch and transformers.
"""

import json
from pathlib import Path

import torch
import transformers as hf

from tests.reference.record import SYMMETRIC, rgb

FOLDER = Path(__file__).parent / "whole_clip"
WORDS = ["<pad>", "lung", "apex", "is", "cut", "off", "included", "<start>", "<end>"]
SENTENCES = ["lung apex is cut off", "lung apex is included"]

if __name__ == "__main__":
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    shape["intermediate_size"] = 24
    ends = {"pad_token_id": 0, "bos_token_id": 7, "eos_token_id": 8}
    config = hf.CLIPConfig(
        text_config=shape | ends | {"vocab_size": len(WORDS), "max_position_embeddings": 12},
        vision_config=shape | {"patch_size": 8, "image_size": 32},
        projection_dim=8,
    )
    model = hf.CLIPModel(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, 0.4)
        model.save_pretrained(FOLDER)
        tokens = model.vision_model(rgb(32, SYMMETRIC)).last_hidden_state
        images = model.visual_projection(model.vision_model.post_layernorm(tokens))[0]
        texts = []
        for sentence in SENTENCES:
            ids = torch.tensor([[7, *map(WORDS.index, sentence.split()), 8]])
            texts.append(model.text_projection(model.text_model(ids).pooler_output)[0])
        cosines = torch.cosine_similarity(images[:, None], torch.stack(texts)[None], dim=-1)
    recorded = {"words": WORDS, "sentences": SENTENCES, "cosines": cosines.tolist()}
    (FOLDER / "recorded.json").write_text(json.dumps(recorded))
