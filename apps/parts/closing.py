"""Ends a visitor's session, and drops all that it holds, soon after their page closes."""

import asyncio
import gc
from contextlib import suppress

import streamlit as st
from streamlit import runtime
from streamlit.runtime.scriptrunner import get_script_run_ctx
from streamlit.runtime.state import SessionState

_RECONNECT_SECONDS = 3


def _close_when_left(session: tuple[str, SessionState]) -> None:
    """Called on the server's loop when the connection ends. A short break in it loses nothing."""
    name, state = session

    def close() -> None:
        if runtime.get_instance().is_active_session(name):
            _close_when_left(session)
        else:
            runtime.get_instance().close_session(name)
            asyncio.get_running_loop().call_later(1, empty)  # Once its script has stopped.

    def empty() -> None:
        # The server's loop keeps its last session, and `clear` would keep the widgets' closures.
        SessionState.__init__(state)
        gc.collect()

    with suppress(RuntimeError):  # No server runs, as in a test.
        asyncio.get_running_loop().call_later(_RECONNECT_SECONDS, close)


@st.cache_resource(scope="session", on_release=_close_when_left, show_spinner=False)
def end_with_the_page() -> tuple[str, SessionState]:
    """Streamlit itself keeps a closed page's uploads until other visitors displace its session."""
    context = get_script_run_ctx()
    assert context
    return context.session_id, context.session_state._state
