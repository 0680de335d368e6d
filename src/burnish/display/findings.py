"""The checker's report, in words."""

from typing import TextIO

from burnish.checker.findings import CheckReport, Finding
from burnish.display.text import Line, print_lines
from burnish.errors import shorten

_WIDTH = 200
_LABELS = {"fail": "failed", "warn": "warning", "info": "note"}
_STYLES = {"fail": "red", "warn": "yellow", "info": "dim", "pass": "green"}
_HEADLINES = {
    "pass": "Passed",
    "warn": "Passed, with warnings",
    "fail": "Failed: training on this would be pointless or wrong",
}


def describe(finding: Finding) -> str:
    scores = (
        f"{kind} {'unscored' if s is None else f'{s:.4g}'}" for kind, s in finding.scores.items()
    )
    parts = {
        "in": finding.task,
        "prompt": finding.prompt and shorten(finding.prompt, _WIDTH),
        "scored": None if finding.text is None else _quoted(finding.text),
        "scores": "; ".join(scores),
        "fix": finding.mend,
    }
    return "\n".join(
        [
            f"{_LABELS[finding.severity]}: {finding.message} [{finding.check}]",
            *(f"  {f'{label}:':8}{text}" for label, text in parts.items() if text),
            *(f"  | {line}" for line in finding.detail.splitlines()),
        ]
    )


def show_report(report: CheckReport, stream: TextIO) -> None:
    lines: list[Line] = []
    for finding in report.findings:
        headline, *rest = describe(finding).split("\n")
        lines += [[(headline, _STYLES[finding.severity])], *([(line, "")] for line in rest), []]
    lines.append([(f"{_HEADLINES[report.status]}.", f"bold {_STYLES[report.status]}")])
    if report.tasks:
        played = f"{report.played} of {report.tasks:,} task(s) played for {report.algorithm}"
        lines.append([(f"{report.environment}: {played}, in {report.calls} scorer call(s).", "")])
    print_lines(lines, stream)


def _quoted(text: str) -> str:
    """With its spaces and line breaks in view, since they may be the cause."""
    more = f"… ({len(text):,} characters)" if len(text) > _WIDTH else ""
    return repr(text[:_WIDTH]) + more
