"""Label names: one spelling for each, and the lists that the published systems use."""

import re
import unicodedata

NORMAL = "normal"
ABNORMAL = "abnormal"  # A radiologist saw something, whether or not a finding names it.
OPACITY = "lung_opacity"  # RSNA's class: an opacity that could be pneumonia.

FINDINGS = (
    "atelectasis", "cardiomegaly", "effusion", "infiltration", "mass", "nodule", "pneumonia",
    "pneumothorax", "consolidation", "edema", "emphysema", "fibrosis", "pleural_thickening",
    "hernia",
)  # fmt: skip
# The others are too rare in NIH's films for a score to mean much.
COMMON_FINDINGS = tuple(n for n in FINDINGS if n not in ("emphysema", "fibrosis", "hernia"))
EIGHT_CLASSES = (
    "effusion", "pneumonia", "pneumothorax", "tuberculosis", "covid19", "effusion_pneumonia",
    "pneumothorax_effusion", NORMAL,
)  # fmt: skip

_URGENCY = {
    "pneumothorax": 5,
    "edema": 3,
    "pneumonia": 3,
    "consolidation": 3,
    "mass": 3,
    "effusion": 2,
}
_SYNONYMS = {
    "covid": "covid19",
    "covid_19": "covid19",
    "tb": "tuberculosis",
    "no_finding": NORMAL,
    "no_findings": NORMAL,
    "pleural_effusion": "effusion",
    "infiltrate": "infiltration",
    "oedema": "edema",
    "pneumonia_effusion": "effusion_pneumonia",
    "effusion_pneumothorax": "pneumothorax_effusion",
}


def snake_case(text: str) -> str:
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", text).lower()).strip("_")


def label_name(text: str) -> str:
    """`Pleural Effusion` → `effusion`; `COVID-19` → `covid19`."""
    name = snake_case(text)
    return _SYNONYMS.get(name, name)


def urgency(label: str) -> int:
    """How much sooner a finding needs a radiologist's eye, from 1 to 5. The order is our own."""
    return _URGENCY.get(label, 1)


def in_usual_order(labels: set[str], usual: tuple[str, ...]) -> list[str]:
    return [label for label in usual if label in labels] + sorted(labels - set(usual))


def display_name(label: str, class_count: int) -> str:
    """The label for people. A model cannot know that a film is normal, so it never says so."""
    if label == NORMAL:
        others = {2: "not the other class", 8: "none of the other seven"}
        return others.get(class_count, f"none of the other {class_count - 1}")
    if label == "covid19":
        return "COVID-19"
    return label.replace("_", " + " if label in EIGHT_CLASSES else " ")
