"""Draws a user's or a bundle's text, which Streamlit's own messages would read as Markdown."""

import streamlit as st

from kit.rendering import render


def show(template: str, **values: object) -> None:
    st.html(render(f"app/{template}.html", **values))


def notice(text: str) -> None:
    show("notice", text=text)
