"""The model card, made from the manifest alone."""

from kit.datasets.credits import credit
from kit.rendering import render
from kit.serving.manifest import Manifest


def model_card(manifest: Manifest) -> str:
    return render(f"card_{manifest.system}.md", "card.md", manifest=manifest, credit=credit)
