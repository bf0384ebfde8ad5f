"""Trains on films with their patients' data, some of it withheld."""

from collections.abc import Sequence
from dataclasses import replace

import keras
import numpy as np

from kit.datasets.history import without_earliest_films
from kit.datasets.patient import Patient
from kit.datasets.studies import Studies
from kit.serving.bundle import Bundle
from kit.systems.vit14.model import stack_layers
from kit.systems.vit14.presets import PRESETS, Vit14Settings
from kit.training.classifier import ClassifierRun
from kit.training.losses import findings_objective
from kit.training.network import LAST_LAYER, PATIENT, Network, Objective
from kit.training.run import Data


def patient_objective(settings: Vit14Settings, studies: Studies, network: Network) -> Objective:
    if not settings.patch_scores:
        settings = settings.model_copy(update={"box_weight": 0})  # There is no map to teach.
    objective = findings_objective(settings, studies, network)
    if network.auxiliary is None:
        return objective
    patients, labels = studies.patient_data(), studies.labels
    training = (studies.table["split"] == "train").to_numpy()

    def patient_vector(row: int, draw: int) -> np.ndarray:
        """In training, withhold everything at random, and each field, so that none is needed."""
        random = np.random.default_rng([settings.seed, row, draw, 1])
        everything, *fields = (random.random(5) < settings.withhold) & training[row]
        withheld = [
            name for name, gone in zip(Patient._fields, fields, strict=True) if gone or everything
        ]
        return (
            patients[row]
            ._replace(**{n: Patient._field_defaults[n] for n in withheld})
            .vector(labels)
        )

    return replace(objective, auxiliary=lambda ids: np.stack([patient_vector(*p) for p in ids]))


class Vit14Run(ClassifierRun[Vit14Settings]):
    name, settings_type, presets = "vit14", Vit14Settings, PRESETS
    stack_layers = staticmethod(stack_layers)
    scores_abnormality = True
    objective = staticmethod(patient_objective)

    @classmethod
    def load_model(cls, settings: Vit14Settings, bundle: Bundle) -> keras.Model:
        model = super().load_model(settings, bundle)
        if bundle.manifest.format_version == 1 and settings.patient_data == "with_history":
            # Format 1 measured a patient's part from one with every finding in the history.
            labels = bundle.manifest.labels
            reference = Patient(history="|".join(labels)).vector(labels)[None]
            patient = keras.Model(model.inputs[1], model.get_layer(f"{PATIENT}_scores").output)
            theirs, ours = patient.predict_on_batch(reference)[0]
            model.get_layer(LAST_LAYER).bias.assign_add(ours - theirs)
        return model

    def load(self, data: Data, where: Sequence[str]) -> Studies:
        studies = super().load(data, where)
        return without_earliest_films(studies) if self.settings.drop_earliest else studies


SYSTEM = Vit14Run
