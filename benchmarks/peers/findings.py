"""torchxrayvision's findings for a folder: `findings.py usual|tuned FOLDER OUT.csv`."""

import csv
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torchxrayvision as xrv

BATCH = 4


def load(path: Path, engine: str) -> torch.Tensor:
    square = xrv.datasets.XRayCenterCrop()(xrv.utils.load_image(str(path)))
    return torch.from_numpy(xrv.datasets.XRayResizer(224, engine)(square))


@torch.inference_mode()
def usual(model: torch.nn.Module, paths: list[Path]) -> Iterator[list[float]]:
    """With the library's defaults, a film at a time."""
    for path in paths:
        yield model(load(path, "skimage")[None])[0].tolist()


def tuned(model: torch.nn.Module, paths: list[Path]) -> Iterator[list[float]]:
    """OpenCV's resizing, bfloat16, channels last, and a small batch on each core."""
    model = model.to(torch.bfloat16, memory_format=torch.channels_last)
    cores = min(torch.get_num_threads(), len(paths))
    torch.set_num_threads(torch.get_num_threads() // cores)
    size = min(BATCH, len(paths) // cores)

    @torch.inference_mode()
    def score(start: int) -> list[list[float]]:
        batch = torch.stack([load(path, "cv2") for path in paths[start : start + size]])
        return model(batch.to(torch.bfloat16, memory_format=torch.channels_last)).tolist()

    with ThreadPoolExecutor(cores) as pool:
        for rows in pool.map(score, range(0, len(paths), size)):
            yield from rows


def main(setup: str, folder: str, out: str) -> None:
    paths = sorted(Path(folder).iterdir())
    model = xrv.models.DenseNet(apply_sigmoid=True).eval()  # Random weights take the same time.
    scores = {"usual": usual, "tuned": tuned}[setup](model, paths)
    with open(out, "w", newline="") as file:
        csv.writer(file).writerows([path, *row] for path, row in zip(paths, scores, strict=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
