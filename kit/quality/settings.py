"""The settings of the extractor and the aligner. `docs/triplets.md` describes each."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from kit.training.settings import MINILM, AtLeastOne, FitSettings

PhraseVector = Literal["means", "cls"]


class TripletSettings(BaseModel):
    """A mixin for a system's settings."""

    text_weights: str = MINILM
    reports: str = ""
    hold_out_wordings: bool = False
    generated_sentences: Annotated[int, Field(ge=50)] = 20_000
    extractor_blocks: AtLeastOne = 3
    extractor_epochs: AtLeastOne = 4
    extractor_width: AtLeastOne = 96
    aligner_epochs: AtLeastOne = 4
    phrase_vector: PhraseVector = "means"


def stage_settings(seed: int, epochs: int, batch_size: int, rate: float) -> FitSettings:
    return FitSettings(
        seed=seed,
        precision="float32",
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=rate,
        gradient_clip=1.0,
    )
