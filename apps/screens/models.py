"""Each model's scores and card, and the choice of the visitor's own."""

from pathlib import Path

import streamlit as st

from kit.errors import KitError
from kit.files import fingerprint
from kit.scoring.recorded import subjects
from kit.serving.bundle import CARD_FILE, IN_RUN_FOLDER, MANIFEST_FILE, open_bundle, shipped_models
from kit.serving.manifest import ENSEMBLE
from parts import own_models
from parts.charts import show_charts
from parts.markup import show_error


def ask_for_folder() -> str | None:
    """What is typed is taken as it stands, and never completed to some run's name."""
    runs = sorted(str(m.parents[1]) for m in Path().glob(f"runs/*/{IN_RUN_FOLDER}/{MANIFEST_FILE}"))
    with st.form("own", border=False), st.container(horizontal=True, vertical_alignment="bottom"):
        typed = st.text_input(
            "Use a model of your own",
            key="folder",
            placeholder="Its folder, such as runs/mine",
        )
        is_given = st.form_submit_button("Use this model")
    if runs:
        st.selectbox(
            "Trained in the app's folder",
            runs,
            None,
            key="run",
            on_change=take_run,
            placeholder="Or fill in a run from the app's folder",
            label_visibility="collapsed",
        )
    return typed.strip().strip("\"'") if is_given else None


def take_run() -> None:
    st.session_state.update(folder=st.session_state["run"] or "", run=None)


def title(name: str) -> str:
    purpose = own_models.PURPOSES.get(name)
    return f"{purpose} ({'yours' if name in own else name})" if purpose else name


own = own_models.folders()
left, right = st.columns([7, 5], gap="medium")
with right:
    if folder := ask_for_folder():
        try:
            with st.spinner("Checking the model"):
                st.session_state["shown_model"] = own_models.add(
                    Path(folder).expanduser().absolute()
                )
            st.rerun()
        except (KitError, OSError, RuntimeError, ValueError) as cause:
            show_error("That model was not used, and nothing has changed", cause)
with left:
    names = [name for name in own_models.PURPOSES if name in shipped_models()]
    names += [name for name in own if name not in names]
    shown = st.session_state.get("shown_model")
    name = st.session_state["shown_model"] = st.pills(
        "Model",
        names,
        default=shown if shown in names else ENSEMBLE,
        format_func=title,
        required=True,
        key=f"model_{fingerprint(own)}",
        wrap=True,
    )
    if name in own:
        action = "Use the shipped model" if name in own_models.PURPOSES else "Remove this model"
        st.button(action, on_click=own_models.remove, args=[name])

bundle = open_bundle(own_models.model(name, own).path)
scored = dict(item for one in bundle.manifest.evaluations for item in subjects(one).items())
scores, card = st.tabs(["Scores", "Model card"])
with scores:
    if scored:
        show_charts(scored)
    else:
        st.markdown("This model holds no scores. `python -m kit.evaluate --record` adds them.")
text = (bundle.folder / CARD_FILE).read_text(encoding="utf-8", errors="replace")
# A card quotes the names of its data, and a picture in one would be fetched from its address.
card.markdown(text.replace("![", "!\u200b["), width=900)
