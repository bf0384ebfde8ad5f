"""The seeded inputs that both the reference libraries and our networks are given."""

import numpy as np

VGG_DEPTHS = {"vgg16": (2, 2, 3, 3, 3), "vgg19": (2, 2, 4, 4, 4)}


def grey_image(size):
    """Smooth waves and noise in [-1, 1], as a batch of one."""
    y, x = np.mgrid[:size, :size] / size
    noise = np.random.default_rng(0).uniform(-0.2, 0.2, (size, size))
    return (0.7 * np.sin(9 * x) * np.cos(5 * y) + noise)[None, ..., None].astype(np.float32)


def vgg_tensors(name):
    """Random convolutions under timm's names: a VGG checkpoint is too large to keep."""
    random, tensors, index, inputs = np.random.default_rng(0), {}, 0, 3
    for depth, filters in zip(VGG_DEPTHS[name], (64, 128, 256, 512, 512), strict=True):
        for _ in range(depth):
            kernel = random.standard_normal((filters, inputs, 3, 3), np.float32)
            tensors[f"features.{index}.weight"] = kernel * (2 / (9 * inputs)) ** 0.5
            tensors[f"features.{index}.bias"] = random.standard_normal(filters, np.float32) / 10
            index, inputs = index + 2, filters
        index += 1
    return tensors


TOKEN_IDS = [1, 7, 19, 7, 28, 4, 2]
SENTENCE = "No pneumothorax; the Hémidiaphragm is raised by 2.5 cm."


def word_salads():
    """References, and reports that share some of their words."""
    random = np.random.default_rng(0)
    references = [
        random.choice(list("abcdefg"), random.integers(3, 90)).tolist() for _ in range(30)
    ]
    reports = [
        [w if random.random() < 0.7 else "x" for w in words[random.integers(3) :]]
        + ["a"] * random.integers(4)
        for words in references
    ]
    return references, reports
