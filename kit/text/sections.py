"""The sections of a radiology report."""

import re
from typing import NamedTuple

FINDINGS, IMPRESSION = "findings", "impression"

_ABOUT_THIS_FILM = r"findings?(?: and impression)?|impressions?|conclusions?|opinion|results?"
_BACKGROUND = (
    r"(?:(?:clinical|patient|relevant|medical|underlying medical) )?"
    r"(?:indications?|history|information|details|question|condition)"
    r"|reason for (?:this )?(?:exam(?:ination)?|study)|comparisons?|technique|exam(?:ination)?"
    r"|recommendation(?:s|\(s\))?|notification"
)
_NAMES = rf"(?P<film>{_ABOUT_THIS_FILM})|(?P<background>{_BACKGROUND})"
# A known heading ends in a colon, or has a line to itself.
_KNOWN = re.compile(rf"\b(?:{_NAMES})[ \t]*(?::|(?P<alone>\r?$))", re.IGNORECASE | re.MULTILINE)
_OTHER = re.compile(r"^[ \t]*[A-Z][A-Za-z ,/-]{2,50}:|\n[ \t\r]*\n", re.MULTILINE)
_SENTENCE = re.compile(
    r"(?:[^.;!\n]|(?<=\d)\.(?=\d)|(?<=\b[vV][sS])\.|\n(?![ \t\r]*(?:\n|[-*•]|[A-Z][a-z])))+"
)


class Span(NamedTuple):
    start: int
    end: int


def spans_about_the_film(report: str) -> list[Span]:
    """All of a report but its indication, history, comparison, technique and recommendations."""
    headings = [match for match in _KNOWN.finditer(report) if _is_heading(match)]
    ends = [*(match.start() for match in headings), len(report)]
    spans, last_findings = [Span(0, ends[0])], _last_findings(headings)
    for match, end in zip(headings, ends[1:], strict=True):
        if match["film"]:
            spans.append(Span(match.end(), end))
        else:
            # The findings may follow under a heading of their own (`CHEST, PA:`), or under none.
            text_starts = end - len(report[match.end() : end].lstrip())
            resumes = _OTHER.search(report, text_starts + 1, end)
            if resumes and last_findings < end:
                spans.append(Span(resumes.start(), end))
    return [span for span in spans if span.start < span.end]


def sentences(report: str) -> list[str]:
    """Those that are about the film, without their full stops."""
    parts = (report[start:end] for start, end in spans_about_the_film(report))
    found = (" ".join(match.split()) for part in parts for match in _SENTENCE.findall(part))
    return [sentence for sentence in found if sentence]


def section(report: str, name: str) -> str:
    """The `findings` or the `impression`. Text with no headings at all counts as findings."""
    headings = [match for match in _KNOWN.finditer(report) if _is_heading(match)]
    if not headings:
        return " ".join(report.split()) if name == FINDINGS else ""
    ends = [*(match.start() for match in headings[1:]), len(report)]
    parts = (
        report[match.end() : end]
        for match, end in zip(headings, ends, strict=True)
        if match["film"]
        and match["film"].lower().startswith(("finding", "result")) == (name == FINDINGS)
    )
    return " ".join(" ".join(parts).split())


def join_sections(findings: str, impression: str) -> str:
    parts = {FINDINGS: findings.strip(), IMPRESSION: impression.strip()}
    return "\n\n".join(f"{name.capitalize()}: {text}" for name, text in parts.items() if text)


def _is_heading(match: re.Match[str]) -> bool:
    line_start = match.string.rfind("\n", 0, match.start()) + 1
    return match["alone"] is None or not match.string[line_start : match.start()].strip()


def _last_findings(headings: list[re.Match[str]]) -> int:
    starts = (h.start() for h in headings if (h["film"] or "").lower().startswith("finding"))
    return max(starts, default=-1)
