"""The app: `streamlit run apps/demo.py`, or `python -m kit.app` once the kit is installed."""

import sys
from pathlib import Path

import streamlit as st
from starlette.formparsers import MultiPartParser
from streamlit.runtime.uploaded_file_manager import UploadedFile

_CHECKOUT = Path(__file__).parents[1]
if (_CHECKOUT / "kit").is_dir() and str(_CHECKOUT) not in sys.path:
    sys.path.insert(0, str(_CHECKOUT))  # So that it runs without being installed.

from kit import NOT_A_DEVICE
from kit.errors import KitError
from parts import browser, closing, own_models, visit
from parts.markup import notice, show, show_error

MultiPartParser.spool_max_size = 0  # Or an upload over 1 MB passes through a temporary file.
# Streamlit would copy every upload at every click. The app never changes one.
UploadedFile.__deepcopy__ = lambda upload, _: upload  # type: ignore[attr-defined]


def main() -> None:
    """A function, since Streamlit keeps the globals of the last script that ran."""
    st.set_page_config("CXR Kit", layout="wide")
    st.html(Path(__file__).with_name("style.css"))
    closing.end_with_the_page()
    screens = study, table, _ = [
        st.Page("screens/study.py", title="Read a study"),
        st.Page("screens/films.py", title="Many films"),
        st.Page("screens/models.py", title="Models"),
    ]
    screen = st.navigation(screens, position="hidden")  # On a phone, its menu covers the screen.
    heading, drop = st.columns([5, 7], gap="medium")
    with heading.container(horizontal=True, vertical_alignment="center", gap="small"):
        st.html(f'<h1 class="name">CXR Kit</h1><p class="note">{NOT_A_DEVICE}</p>', width="content")
        with st.container(horizontal=True, gap=None, width="content"):
            for link in screens:
                st.page_link(link)
    # Drawn on every screen, because a widget that is not drawn forgets its files.
    uploads = drop.file_uploader(
        "Chest films: PNG, JPEG or DICOM", accept_multiple_files=True, label_visibility="collapsed"
    )
    mine = visit.current()
    try:
        with st.container(key="notices"):  # One element, so that those after it keep their places.
            unread = mine.receive(uploads, keep_choice=screen is table)
            sent = browser.messages(*mine.room)
            mine.order = sent.get("order", mine.order)
            if "tick" in sent:
                mine.choose(sent["tick"])
            if "typed" in sent and screen is not study:  # There, the box itself has it.
                mine.keep_typed(sent["typed"])
            if refused := sent.get("refused", unread):
                notice(f"Over the limit, so not read: {refused} of your files. {visit.LIMIT}")
            if own := own_models.in_use():
                show("own_models", models=[(own_models.purpose(n), at) for n, at in own.items()])
        screen.run()
    except (KitError, OSError) as cause:
        show_error("Error", cause)


main()
