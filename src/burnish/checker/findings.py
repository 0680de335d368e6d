"""What the checker reports."""

from typing import Literal, get_args

from pydantic import BaseModel, computed_field

Severity = Literal["fail", "warn", "info"]


class Finding(BaseModel):
    """`task`, `text` and `scores` show one case of it: the row, the reply, and what they got."""

    check: str
    severity: Severity
    message: str
    mend: str = ""
    task: str | None = None
    prompt: str | None = None
    text: str | None = None
    scores: dict[str, float | None] = {}
    detail: str = ""


class CheckReport(BaseModel):
    """`calls` counts the episodes that were played as far as their scorer."""

    environment: str
    algorithm: str
    tasks: int = 0
    played: int = 0
    calls: int = 0
    findings: list[Finding]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> Literal["pass", "warn", "fail"]:
        severities = {finding.severity for finding in self.findings}
        return "fail" if "fail" in severities else "warn" if "warn" in severities else "pass"

    def with_findings(self, more: list[Finding]) -> "CheckReport":
        """The gravest come first."""
        order = get_args(Severity)
        findings = sorted(self.findings + more, key=lambda one: order.index(one.severity))
        return self.model_copy(update={"findings": findings})


def not_judged(message: str, mend: str = "") -> Finding:
    return Finding(check="not-judged", severity="info", message=message, mend=mend)


def by_share(count: int, total: int) -> Severity:
    """A flaw in a few tasks leaves the rest worth training on."""
    return "fail" if 2 * count >= total else "warn"
