"""Seconds an image in PyTorch, in its fastest of three setups: `network.py NAME IMAGES`."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch


def build(name: str) -> torch.nn.Module:
    if name == "densenet121":
        import timm

        return timm.create_model(name, num_classes=14)
    from transformers import ViTConfig, ViTModel

    return ViTModel(ViTConfig(), add_pooling_layer=False)


def seconds_each(model: torch.nn.Module, images: int, batch: int, workers: int) -> float:
    x = torch.randn(batch, 3, 224, 224).to(torch.bfloat16, memory_format=torch.channels_last)
    batches = max(images // batch, workers)

    @torch.inference_mode()
    def run(_: int) -> None:
        model(x)

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(run, range(workers)))
        began = time.perf_counter()
        list(pool.map(run, range(batches)))
        return (time.perf_counter() - began) / (batches * batch)


def main(name: str, images: str) -> None:
    model = build(name).eval().to(torch.bfloat16, memory_format=torch.channels_last)
    cores, times = torch.get_num_threads(), {}
    for batch, workers in ((1, 1), (8, 1), (4, cores)):
        torch.set_num_threads(cores // workers)
        times[f"batch {batch} × {workers}"] = seconds_each(model, int(images), batch, workers)
    print(json.dumps({"seconds": min(times.values()), "setups": times}))


if __name__ == "__main__":
    main(*sys.argv[1:])
