"""What Streamlit's widgets cannot do: clicks in our own tables, and downloads that are current."""

from pathlib import Path
from uuid import uuid4

import streamlit as st

_SCRIPTS = Path(__file__).parents[1] / "scripts"
_listen, _save = (
    st.components.v2.component(name, js=(_SCRIPTS / f"{name}.js").read_text(encoding="utf-8"))
    for name in ("listen", "save")
)


def messages(room_for_files: int, room_for_bytes: int) -> dict[str, str]:
    """What the page has sent since the last call. It stops an upload for which there is no room.

    Call it on every screen: a message then arrives even if the screen changes at once.
    """
    sent = _listen(key="listen", data={"files": room_for_files, "bytes": room_for_bytes})
    seen = st.session_state.setdefault("seen_messages", {})
    new = {name: message for name, message in sent.items() if message != seen.get(name)}
    seen.update(new)
    return {name: message["value"] for name, message in new.items()}


def save(name: str, text: str) -> None:
    """Call it after a button's click. A download button would hold the text from before that."""
    _save(key="save", data={"name": name, "text": text, "id": uuid4().hex})
