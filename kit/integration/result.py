"""What DICOM results say of a study. It holds no pixels and no identifier, so it can be kept."""

from pydantic import BaseModel, ConfigDict

from kit.imaging.film import OWN_RESULT
from kit.labels import NORMAL, display_name
from kit.serving.findings import Finding, strongest_findings
from kit.serving.predictor import SKIPPED
from kit.serving.report import Facts, fixed_draft
from kit.serving.study_reading import StudyReading

NO_FILM = SKIPPED + OWN_RESULT
_UPDATED = "This updates an earlier result. The earlier films' pictures are in its capture."


class Result(BaseModel):
    model_config = ConfigDict(frozen=True)

    findings: list[Finding] = []  # Empty if no frontal film was read.
    additional_models: dict[str, list[Finding]] = {}
    abnormality: float | None = None
    ctr: float | None = None
    ctr_cautions: list[str] = []  # They go with the ratio, or with its absence.
    draft: str = ""
    faults: dict[str, str] = {}  # Each one's advice.
    cautions: list[str] = []
    unread: list[str] = []  # The statuses of the files, if there are no findings.

    @classmethod
    def of(cls, study: StudyReading) -> "Result":
        if not study.draft:
            statuses = dict.fromkeys(outcome.status for outcome in study.films.outcomes)
            return cls(unread=[status for status in statuses if status != NO_FILM])
        ctr_cautions = study.anatomy.cautions if study.anatomy else []
        return cls(
            findings=study.findings,
            additional_models=study.additional_models,
            abnormality=study.abnormality,
            ctr=study.anatomy.ratio if study.anatomy else None,
            ctr_cautions=ctr_cautions,
            draft=study.draft.text,
            faults={fault.name: fault.advice for _, fault in study.faults},
            cautions=[caution for caution in study.cautions if caution not in ctr_cautions],
        )

    def after(self, earlier: "Result") -> "Result":
        """The whole study's result, if `earlier` is that of films that are no longer at hand."""
        unread = list(dict.fromkeys(earlier.unread + self.unread))
        parts = [part for part in (earlier, self) if part.findings]
        if not parts:
            return Result(unread=unread)
        findings = strongest_findings([part.findings for part in parts])
        # A draft must agree with the calls, and the decoder cannot write without the films.
        drafts = [part.draft for part in parts if _calls(part.findings) == _calls(findings)]
        measured = min(reversed(parts), key=lambda part: part.ctr is None)
        cautions = [_UPDATED] if earlier.findings else []
        cautions += [caution for part in parts for caution in part.cautions]
        cautions += [f"Another file of this study was {status}." for status in unread]
        return Result(
            findings=findings,
            additional_models={
                name: strongest_findings([part.additional_models[name] for part in parts])
                for name in parts[0].additional_models
            },
            abnormality=max(filter(None, (part.abnormality for part in parts)), default=None),
            ctr=measured.ctr,
            ctr_cautions=measured.ctr_cautions,
            draft=drafts[0] if drafts else fixed_draft(Facts(findings)).text,
            faults=earlier.faults | self.faults,
            cautions=list(dict.fromkeys(cautions)),
        )


def title(label: str) -> str:
    name = "none of the other classes" if label == NORMAL else display_name(label, 0)
    return name[:1].upper() + name[1:]


def _calls(findings: list[Finding]) -> dict[str, tuple[str, str]]:
    return {found.label: (found.grade, found.side) for found in findings}
