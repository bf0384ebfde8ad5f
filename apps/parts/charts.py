"""The charts of one evaluation, as Vega-Lite. A dashed line is what guessing would score."""

from typing import Any

import pandas as pd
import streamlit as st

from kit.scoring import recorded
from kit.scoring.metrics import Metrics
from parts.markup import plain, show

Spec = dict[str, Any]

_HEIGHT, _ROW_HEIGHT = 400, 24
_BLUE, _GREY = "#4c9be8", "#9aa7b6"
_CHANCE = {"strokeDash": [5, 4], "strokeWidth": 1, "tooltip": False}
_LABEL_AXIS = {"labelLimit": 200, "labelFlush": False, "labelOverlap": False}
_LEGEND = {"orient": "bottom", "columns": 2, "title": None, "labelFontSize": 12, "symbolOpacity": 1}
_UNIT = {"domain": [0, 1]}
_NAMES = {
    "image": "Film alone",
    "labeller": "Report alone",
    "fusion": "Film and report",
    "grounded": "The draft",
    "ungrounded": "Free writing",
    "shuffled images": "From the wrong film",
    "constant": "One text for all",
    "nearest neighbour": "A similar film's report",
}
_EVERY = "every finding"
_READERS = (
    " Each dot is a radiologist on the same films. A triangle is one whose vote set the truth, "
    "which flatters them."
)
_AUROC = "How often a film with the finding outscores one without. The dashed line is chance."


def show_charts(scored: dict[str, Metrics]) -> None:
    """`scored` are one model's evaluations, by the names of their data."""
    left, right = st.columns([2, 1], gap="medium")
    results = scored[left.radio("Scored on", list(scored), format_func=plain)]
    curves, readers = recorded.curves(results), recorded.readers(results)
    if len(curves):
        labels = list(curves["label"].unique())
        labels.insert(labels[0] == recorded.ABNORMALITY, _EVERY)
        label = right.selectbox("Curves of", labels, format_func=str.capitalize)
        if label != _EVERY:
            curves, readers = (table[table["label"] == label] for table in (curves, readers))
    marks = _READERS if len(readers) else ""
    charts = [
        ("AUROC", _AUROC, recorded.areas(results), _intervals("AUROC", is_area=True)),
        (
            "ROC curve",
            f"Cases found against false alarms. The dashed line is chance.{marks}",
            pd.concat([curves, readers]) if len(readers) else curves,
            _roc(with_readers=len(readers) > 0),
        ),
        (
            "Precision and recall",
            "The dashed line is chance: the share of these films that have the finding.",
            curves,
            _precision(),
        ),
        (
            "As more reports are made wrong",
            "Bands are 95% intervals. The dashed line is chance.",
            recorded.wrong_reports(results).replace(_NAMES),
            _wrong_reports(),
        ),
        (
            "The draft beside simpler writers",
            "How well the findings that each one names match the labels, from 0 to 1.",
            recorded.writers(results).replace(_NAMES),
            _intervals("Clinical F1"),
        ),
        (
            "Outlines and ratio",
            "Dice is the overlap with the data's own outlines, from 0 to 1.",
            recorded.overlaps(results),
            _intervals("Score"),
        ),
    ]
    if "agreement" in results:
        st.subheader("How far the drafts agree with the labels", anchor=False)
        show("agreement", rates=results["agreement"])
    drawn = [(title, caption, table, spec) for title, caption, table, spec in charts if len(table)]
    for column, chart in zip(st.columns(max(2, len(drawn)), gap="medium"), drawn, strict=False):
        title, caption, table, spec = chart
        column.subheader(title, anchor=False)
        is_list = spec.get("encoding", {}).get("y", {}).get("field") == "label"
        legend_rows = table["label"].nunique() // 2 if "label" in table else 0
        height = 110 + _ROW_HEIGHT * len(table) if is_list else _HEIGHT + 16 * legend_rows
        column.vega_lite_chart(table, spec, height=height, width="stretch")
        column.caption(caption)


def _number(field: str, title: str, **more: object) -> Spec:
    return {"field": field, "type": "quantitative", "title": title, **more}


def _key(field: str, **scale: object) -> Spec:
    return {"field": field, "type": "nominal", "legend": _LEGEND, "scale": scale}


def _chance(**ends: float) -> Spec:
    """One line, whatever the chart's data and its other encodings."""
    return {
        "name": "chance",
        "transform": [{"sample": 1}],
        "mark": {"type": "rule", "color": _GREY, **_CHANCE},
        "encoding": {"x": None, "y": None}
        | {channel: {"datum": end, "type": "quantitative"} for channel, end in ends.items()},
    }


def _intervals(measure: str, is_area: bool = False) -> Spec:
    title = f"{measure}, with 95% intervals"
    shared: Spec = {
        "tooltip": [{"field": "label"}]
        + [_number(part, part, format=".3f") for part in ("value", "low", "high")]
    }
    if is_area:
        shared["color"] = _key("standing", domain=recorded.STANDINGS, range=[_BLUE, "#77828f"])
    ends = {"x": _number("low", title, scale={"zero": not is_area}), "x2": {"field": "high"}}
    return {
        "encoding": {"y": {"field": "label", "sort": None, "title": None, "axis": _LABEL_AXIS}},
        "layer": [
            {"mark": {"type": "rule", "strokeWidth": 2, "color": _BLUE}, "encoding": shared | ends},
            {
                "mark": {"type": "circle", "size": 70, "opacity": 1, "color": _BLUE},
                "encoding": shared | {"x": _number("value", title)},
            },
            *[_chance(x=0.5)] * is_area,
        ],
    }


def _curve(x: Spec, y: Spec) -> Spec:
    return {
        "transform": [{"filter": "isValid(datum.point)"}],
        "mark": {"type": "line", "strokeWidth": 1.8},
        "encoding": {
            "x": x,
            "y": y,
            "order": {"field": "point"},
            "color": _key("label", scheme="tableau20"),
            "tooltip": [{"field": "label"}, x, y],
        },
    }


def _roc(with_readers: bool) -> Spec:
    x = _number("false_positive_rate", "False alarms (1 - specificity)", scale=_UNIT)
    y = _number("sensitivity", "Cases found (sensitivity)", scale=_UNIT)
    readers = {
        "name": "readers",
        "transform": [{"filter": "isValid(datum.reader)"}],
        "mark": {"type": "point", "size": 90, "filled": True, "stroke": "white", "strokeWidth": 1},
        "encoding": {
            "x": x,
            "y": y,
            "color": _key("label", scheme="tableau20"),
            "shape": {
                "condition": {"test": "datum.set_the_truth", "value": "triangle-up"},
                "value": "circle",
            },
            "tooltip": [{"field": "reader"}, {"field": "label"}, x, y],
        },
    }
    return {"layer": [_curve(x, y), _chance(x=0, y=0, x2=1, y2=1), *[readers] * with_readers]}


def _precision() -> Spec:
    x = _number("sensitivity", "Cases found (recall)", scale=_UNIT)
    y = _number("precision", "Calls that are right (precision)", scale=_UNIT)
    chance = {
        "name": "chance",
        "transform": [{"filter": "datum.point == 0"}],
        "mark": {"type": "rule", **_CHANCE},
        "encoding": {"y": y | {"field": "prevalence"}, "color": _key("label", scheme="tableau20")},
    }
    return {"layer": [_curve(x, y), chance]}


def _wrong_reports() -> Spec:
    measure, scale = "Mean AUROC", {"zero": False}
    shared = {
        "x": _number("wrong_share", "Reports wrong", axis={"format": "%", "tickCount": 4}),
        "color": _key("classifier", scheme="tableau10"),
    }
    band = {"y": _number("low", measure, scale=scale), "y2": {"field": "high"}}
    return {
        "layer": [
            {"mark": {"type": "area", "opacity": 0.1}, "encoding": shared | band},
            {
                "mark": {"type": "line", "point": True},
                "encoding": shared | {"y": _number("value", measure)},
            },
            _chance(y=0.5),
        ],
    }
