"""A plain PyTorch fine-tune of DenseNet-121: `recipe.py TABLE.csv STEPS`.

The table has `path`, `split` and a column a label. With STEPS above 0 it stops there, and reports
how long the remaining steps would take at the same pace.
"""

import json
import math
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pandas as pd
import timm
import torch
from sklearn.metrics import roc_auc_score
from torch.nn import functional

SIZE, BATCH, EPOCHS, PEAK_RATE = 224, 16, 6, 3e-4
ROTATION, ZOOM, SHIFT, GAMMA = math.radians(10), 0.12, 0.06, 0.3
WARM_STEPS = 2  # The first are slower, and would inflate an extrapolation.
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def load(rows: pd.DataFrame) -> tuple[torch.Tensor, torch.Tensor]:
    def read(path: str) -> np.ndarray:
        grey = cv2.imread(path, cv2.IMREAD_GRAYSCALE)
        return cv2.resize(grey, (SIZE, SIZE), interpolation=cv2.INTER_AREA)

    with ThreadPoolExecutor() as pool:
        films = np.stack(list(pool.map(read, rows["path"])))
    truth = rows.drop(columns=["path", "split"]).fillna(0).to_numpy(np.float32)
    return torch.from_numpy(films)[:, None], torch.tensor(truth)


def augment(films: torch.Tensor) -> torch.Tensor:
    angle, zoom, across, down, gamma = torch.rand(5, len(films)) * 2 - 1
    cos, sin = (f(angle * ROTATION) * (1 + zoom * ZOOM) for f in (torch.cos, torch.sin))
    matrix = torch.stack([cos, -sin, 2 * SHIFT * across, sin, cos, 2 * SHIFT * down], dim=1)
    grid = functional.affine_grid(matrix.view(-1, 2, 3), list(films.shape), align_corners=False)
    moved = functional.grid_sample(films, grid, align_corners=False)
    return moved ** torch.exp(gamma * GAMMA)[:, None, None, None]


def logits(model: torch.nn.Module, films: torch.Tensor) -> torch.Tensor:
    with torch.autocast("cpu", torch.bfloat16):
        return model(((films - MEAN) / STD).contiguous(memory_format=torch.channels_last)).float()


@torch.inference_mode()
def aurocs(model: torch.nn.Module, rows: pd.DataFrame) -> dict[str, float]:
    films, truth = load(rows)
    scores = torch.cat([logits(model.eval(), batch / 255) for batch in films.split(BATCH)])
    return {
        label: roc_auc_score(truth[:, at], scores[:, at])
        for at, label in enumerate(rows.columns.drop(["path", "split"]))
        if truth[:, at].any()
    }


def main(path: str, stop_at: int) -> dict[str, object]:
    torch.manual_seed(0)
    table = pd.read_csv(path)
    films, truth = load(table.query("split == 'train'"))
    model = timm.create_model("densenet121.tv_in1k", pretrained=True, num_classes=truth.shape[1])
    model = model.to(memory_format=torch.channels_last).train()
    per_epoch = len(films) // BATCH
    orders = [torch.randperm(len(films))[: per_epoch * BATCH] for _ in range(EPOCHS)]
    steps, ends = torch.cat(orders).split(BATCH), []
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_RATE, total_steps=len(steps))
    for rows in steps:
        scores = logits(model, augment(films[rows] / 255))
        optimizer.zero_grad()
        functional.binary_cross_entropy_with_logits(scores, truth[rows]).backward()
        optimizer.step()
        schedule.step()
        ends.append(time.perf_counter())
        if stop_at and max(stop_at, WARM_STEPS + 1) <= len(ends) < len(steps):
            pace = np.diff(ends[WARM_STEPS - 1 :]).mean()
            remaining = pace * (len(steps) - len(ends))
            return {"steps": len(ends), "of": len(steps), "remaining_seconds": remaining}
    scored = aurocs(model, table.query("split == 'test'"))
    return {"steps": len(steps), "of": len(steps), "remaining_seconds": 0, "aurocs": scored}


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], int(sys.argv[2]))))
