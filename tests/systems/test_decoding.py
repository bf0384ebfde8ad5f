"""Beam search, the decoders, the grounded draft and the text metrics."""

from itertools import product

import keras
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from kit.datasets.studies import Studies
from kit.labels import FINDINGS
from kit.models import build_model
from kit.serving.bundle import open_bundle
from kit.serving.findings import Finding
from kit.serving.report import Facts, Grounder, fixed_draft
from kit.serving.search import beam_search
from kit.systems.report import metrics
from kit.systems.report.agreement import agreement
from kit.systems.report.evaluate import UNSEEN_CLAIM
from kit.systems.report.model import MaskedSparseCrossentropy, stack_layers
from kit.systems.report.train import SYSTEM
from kit.text import grammar
from kit.text.grammar import Claim
from kit.text.labeller import Labeller
from kit.text.words import END, START, Vocabulary, clean
from tests.conftest import ROOT
from tests.reference.inputs import word_salads

WORDS, LONGEST = 4, 4
SHAPES = {"features": (6,), "grid": (4, 3), "second": (3,), "findings": (2, 3)}


def made_up_model(seed, studies):
    """Logits that depend on the study and on the whole prefix, which the state carries."""
    table = np.random.default_rng(seed).normal(0, 1.5, (studies, 5**6, WORDS)).astype(np.float32)

    def step(tokens, state):
        prefix = state["prefix"] * 5 + tokens + 1
        return table[state["study"], prefix], {"prefix": prefix}

    return step, {"study": np.arange(studies), "prefix": np.zeros(studies, int)}


def log_probabilities(step, study, tokens):
    state = {"study": np.array([study]), "prefix": np.zeros(1, int)}
    for token in (START, *tokens):
        logits, changed = step(np.array([token]), state)
        state |= changed
        yield logits[0] - np.logaddexp.reduce(logits[0])


@given(st.integers(0, 999))
def test_a_wide_beam_finds_what_exhaustive_search_does(seed):
    step, state = made_up_model(seed, 2)
    others = [word for word in range(WORDS) if word != END]
    every = [(*start, END) for n in range(LONGEST) for start in product(others, repeat=n)]
    for study, found in enumerate(beam_search(step, state, WORDS**LONGEST, LONGEST)):
        scores = {
            tokens: np.mean(
                [p[t] for p, t in zip(log_probabilities(step, study, tokens), tokens, strict=False)]
            )
            for tokens in every
        }
        assert tuple(found[0].tokens) == max(scores, key=scores.get)
        assert {tuple(h.tokens): h.score for h in found} == pytest.approx(scores, abs=1e-4)


@given(st.integers(0, 999), st.integers(1, 4))
def test_studies_in_a_batch_get_what_they_get_alone_and_width_one_is_greedy(seed, width):
    step, state = made_up_model(seed, 3)
    for study, found in enumerate(beam_search(step, state, width, LONGEST)):
        alone = beam_search(step, {n: rows[[study]] for n, rows in state.items()}, width, LONGEST)
        assert found == alone[0]
        if width == 1:
            tokens = found[0].tokens[: LONGEST - 1]
            assert [p.argmax() for p in log_probabilities(step, study, tokens[:-1])] == tokens


def test_the_papers_decoder_has_the_papers_parameters():
    model = build_model("report", "paper")
    assert sum(np.prod(weight.shape) for weight in model.trainable_weights) == 2_055_325


@pytest.fixture(params=["lstm", "transformer"])
def decoder(request):
    keras.utils.set_random_seed(0)
    return stack_layers(SYSTEM.configure("tiny", {"decoder": request.param}), SHAPES, 9)


def a_study(decoder):
    random = np.random.default_rng(0)
    return {n: random.normal(size=(2, *SHAPES[n])).astype(np.float32) for n in decoder.start.input}


def test_padding_changes_neither_loss_nor_gradient(decoder):
    import tensorflow as tf

    model, results = decoder.model(), []
    for padding in (0, 7):
        words = np.pad([[1, 5, 6, 7, 2], [1, 8, 2, 0, 0]], ((0, 0), (0, padding))).astype(np.int32)
        with tf.GradientTape() as tape:
            logits = model(a_study(decoder) | {"tokens": words[:, :-1]})["logits"]
            loss = MaskedSparseCrossentropy(reduction=None)(words[:, 1:], logits)
        gradients = tape.gradient(loss, model.trainable_weights)
        results.append([loss, *map(tf.convert_to_tensor, gradients)])
    for plain, padded in zip(*results, strict=True):
        np.testing.assert_allclose(padded, plain, atol=1e-5)
    chances = np.asarray(keras.ops.log_softmax(logits))[1]
    assert float(loss[1]) == pytest.approx(-(chances[0, 8] + chances[1, 2]) / 2, abs=1e-5)


def test_carrying_the_state_equals_reading_the_whole_prefix(decoder):
    tokens, study = np.array([[1, 5, 6, 7], [1, 8, 4, 4]], np.int32), a_study(decoder)
    whole, step = decoder.model()(study | {"tokens": tokens})["logits"], decoder.step_model()
    state = decoder.start(study)
    for position in range(4):
        changed = step(state | {"tokens": keras.ops.array(tokens[:, [position]])})
        np.testing.assert_allclose(changed.pop("logits")[:, 0], whole[:, position], atol=1e-4)
        state |= changed


SIDED = [n for n in FINDINGS if n not in ("cardiomegaly", "hernia")]
VALUES = {"present": 1, "possible": -1, "absent": 0}
EVERY_CLAIM = [
    *(Claim((name,), grade) for name in FINDINGS for grade in VALUES),
    *(Claim((name,), grade, "left") for name in SIDED for grade in ("present", "possible")),
    *grammar.claims([Claim((name,), "absent") for name in FINDINGS]),
    *grammar.claims([Claim((name,), "possible") for name in FINDINGS]),
    *grammar.claims([Claim((name,), "possible", "right") for name in SIDED]),
]


def graded(**grades):
    """Each is a grade, perhaps followed by a side."""
    pairs = ((label, text.partition(":")) for label, text in grades.items())
    return [Finding(label, "", grade, 0.5, side=side) for label, (grade, _, side) in pairs]


def test_the_labeller_reads_every_wording_of_the_grammar_as_it_is_meant():
    labeller = Labeller()
    for claim in EVERY_CLAIM:
        brief = [claim.in_brief()] * (claim.grade != "absent")
        for wording in (*claim.wordings(), claim.fixed_wording(), *brief):
            meant = dict.fromkeys(claim.labels, VALUES[claim.grade])
            assert labeller.values(wording) == meant, wording
            assert set(UNSEEN_CLAIM.findall(wording)) == {claim.side} - {""}


def test_no_limitation_or_ratio_reads_as_a_finding():
    faults = open_bundle("quality").manifest.labels
    assert Labeller().values(fixed_draft(Facts([], 0.62, faults)).text) == {}


def test_cardiomegaly_is_not_denied_beside_a_high_ratio():
    drafts = (fixed_draft(Facts(graded(cardiomegaly="absent"), ratio)) for ratio in (0.504, 0.51))
    assert [Labeller().values(draft.text) for draft in drafts] == [{"cardiomegaly": 0}, {}]


def test_urgent_findings_lead_and_one_opacity_is_worded_once():
    findings = graded(
        cardiomegaly="present",
        mass="present:left",
        nodule="possible",
        infiltration="possible:right",
        consolidation="possible:right",
        pneumothorax="possible:left",
        pneumonia="absent",
        effusion="absent",
        edema="indeterminate",
    )
    assert fixed_draft(Facts(findings, 0.564, ["apex_cut_off"])).text == (
        "Findings: There may be a left pneumothorax. There is evidence of a left lung mass. There "
        "may be consolidation or infiltrate in the right lung. There is evidence of cardiomegaly. "
        "There is no evidence of pleural effusion. The cardiothoracic ratio is estimated at 0.56."
        "\n\nImpression: Possible left pneumothorax. Left lung mass. Possible consolidation or "
        "infiltrate in the right lung. Cardiomegaly. The reading is limited by a cut-off apex."
    )


def test_the_decoder_chooses_the_wording_and_a_fixed_one_stands_in():
    liked = clean("A pneumothorax is noted.")
    vocabulary = Vocabulary.of_patients([clean(f"There is no mass seen {' '.join(liked)}")], 1, 99)

    def step(_, state):
        logits = np.zeros((len(state["at"]), len(vocabulary)), np.float32)
        logits[np.arange(len(logits)), np.array(vocabulary.encode(liked * 9)[1:])[state["at"]]] = 9
        return logits, {"at": state["at"] + 1}

    facts = Facts(graded(pneumothorax="present", mass="absent", own_label="present"))
    draft = Grounder(vocabulary).draft(facts, step, {"at": np.zeros(1, int)}, width=5)
    assert (draft.sentences, draft.fixed) == (3, 2)
    assert draft.text == (
        "Findings: A pneumothorax is noted. There is evidence of own label. There is no evidence "
        "of mass.\n\nImpression: Pneumothorax. Own label."
    )


GRADES = st.fixed_dictionaries(
    dict.fromkeys(FINDINGS, st.sampled_from([*VALUES, "indeterminate", "not validated"]))
)
TEMPTING = ["small", "stable", "normal", "tube"]
ANY_WORD = [w for claim in EVERY_CLAIM for w in clean(" ".join(claim.wordings()[:40]))] + TEMPTING
RIVALS = [{"mass", "nodule"}, {"consolidation", "infiltration", "pneumonia"}]


@given(GRADES, st.integers(0, 99))
def test_whatever_a_decoder_offers_the_draft_says_only_what_was_graded(grades, seed):
    vocabulary, random = Vocabulary.of_patients([ANY_WORD], 1, 999), np.random.default_rng(seed)

    def step(tokens, _):
        return random.normal(0, 2, (len(tokens), len(vocabulary))).astype(np.float32), {}

    draft = Grounder(vocabulary).draft(Facts(graded(**grades)), step, {"any": np.zeros(1)}, width=3)
    said, meant = Labeller().values(draft.text), {n: VALUES.get(g) for n, g in grades.items()}
    assert said.items() <= meant.items()
    for name in {name for name in meant if meant[name] is not None} - said.keys():
        assert any(said.get(rival) for group in RIVALS if name in group for rival in group)
    assert not UNSEEN_CLAIM.search(draft.text)
    assert draft.text.startswith("Findings: ") and "\n\nImpression: " in draft.text
    assert draft.indeterminate == [name for name in grades if grades[name] == "indeterminate"]


def test_agreement_with_the_labels_on_a_worked_example():
    drafts = {
        "There is an effusion. Possible pneumothorax. No mass.": {"effusion", "pneumothorax"},
        "There is an effusion. There is edema. No mass. No nodule.": {"edema", "mass"},
        "No pneumothorax.": {"pneumothorax"},
        "No effusion.": set(),
        "Possible nodule.": set(),
        "No edema.": {"hernia"},
    }
    truth = pd.DataFrame([{n: n in found for n in FINDINGS} for found in drafts.values()])
    rates = agreement(list(drafts), Studies.of(pd.DataFrame({"path": list("abcdef")}), truth))
    assert [(round(rate["value"] * rate["of"]), rate["of"]) for rate in rates.values()] == [
        (2, 3), (3, 6), (1, 2), (2, 6), (1, 2), (1, 3), (1, 2),
    ]  # fmt: skip


def test_rouge_and_cider_are_pycocoevalcaps():
    recorded = safetensors.numpy.load_file(ROOT / "tests/reference/text_outputs.safetensors")
    scores = metrics.overlap(*word_salads())
    for name in ("rouge_l", "cider"):
        assert scores[name] == pytest.approx(recorded[name][0], abs=1e-4)


def test_bleu_over_the_corpus_and_as_a_mean_on_a_worked_example():
    scores = metrics.overlap([list("ab"), list("cdefgh")], [list("ab"), list("cdexyz")])
    assert (scores["bleu_1"], scores["mean_bleu_1"]) == (5 / 8, (1 + 3 / 6) / 2)


def test_clinical_f1_is_scikit_learns():
    targets, said = np.random.default_rng(0).random((2, 60, 3)) < 0.5
    names = np.array(["Mass", "Edema", "Pneumonia"])
    references, reports = (
        [". ".join([*names[row], "No nodule."]) for row in side] for side in (targets, said)
    )
    scores = metrics.compare_writers(references, {"it": reports}, np.ones((2, 60)))["writers"]
    for kind in ("macro", "micro"):
        expected = f1_score(targets, said, average=kind)
        assert scores["it"][f"clinical_{kind}_f1"]["value"] == pytest.approx(expected, abs=1e-4)


@given(st.integers(2, 30))
def test_shuffling_gives_no_study_its_own_report(count):
    shuffled = metrics.shuffled(list(range(count)))
    assert sorted(shuffled) == list(range(count)) and all(
        at != to for at, to in enumerate(shuffled)
    )
