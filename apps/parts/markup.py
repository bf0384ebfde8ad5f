"""Draws a user's or a bundle's text, which Streamlit's own messages would read as Markdown."""

from collections.abc import Sequence
from string import punctuation

import streamlit as st

from kit.rendering import render
from kit.serving.decisions import OperatingPoint
from kit.serving.findings import Finding


def show(template: str, **values: object) -> None:
    st.html(render(f"app/{template}.html", **values))


def plain(text: str) -> str:
    """For a widget's label, which is always Markdown."""
    return "".join(f"\\{letter}" if letter in punctuation else letter for letter in text)


def notice(text: str) -> None:
    show("notice", text=text)


def show_error(lead: str, cause: Exception) -> None:
    notice(f"{lead}: {str(cause).replace('the bundle ', 'the model in ')}.")


def show_findings(
    findings: Sequence[Finding],
    points: Sequence[OperatingPoint],
    model: str,
    chosen: str = "",
    multiclass: bool = False,
) -> None:
    """`points` have the thresholds that decided, if any did. `model` says whose it is."""
    values = {"points": points, "model": model, "chosen": chosen, "multiclass": multiclass}
    show("findings", findings=findings, **values)
