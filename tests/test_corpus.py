"""The checker against a corpus: it reports every broken environment, and no healthy one.

A case in corpus/ is an environment.py, or only data if it defines no environment. Its constants
say how to set it up:

    TRAIN, DEV         rows to save beside it
    PARAMS, ALGORITHM, TIMEOUT_SECONDS
    TRAIN_CONFIG       a [train] section; the case is then checked through a config

and what to expect. A broken case has one of the first three, with the checks that name its flaw:

    FAILS              training would be pointless or wrong
    WARNS              training is still worthwhile, and must not be refused
    REPORTS            either severity is fair
    NOT_JUDGED         a healthy case whose reward the checker must say it cannot judge
"""

import runpy
import shutil
from pathlib import Path

import pytest

import burnish

CORPUS = Path(__file__).parent / "corpus"
SEVERITIES = {"FAILS": {"fail"}, "WARNS": {"warn"}, "REPORTS": {"fail", "warn"}}

SHOW_SCORES = {
    "constant-reward",
    "zero-reward",
    "inverted-reward",
    "random-reward",
    "length-reward",
    "wrong-scores-as-gold",
}
SHOW_TEXT = SHOW_SCORES | {"not-finite", "crash", "reported-error", "hang"}
# A row that cannot be read never becomes a task, and a param belongs to none.
SHOW_NO_TASK = {"bad-data", "empty-prompt", "unknown-param"}


def cases(kind):
    return pytest.mark.parametrize(
        "path", sorted((CORPUS / kind).glob("*.py")), ids=lambda path: path.stem
    )


@pytest.fixture
def case(path, monkeypatch):
    monkeypatch.syspath_prepend(CORPUS)
    return runpy.run_path(str(path))


@pytest.fixture
def report(path, case, project):
    folder = project.folder / "data"
    shutil.rmtree(folder)
    folder.mkdir()
    for split in ("train", "dev"):
        if rows := case.get(split.upper()):
            project.rows(split, rows)
    if "reward" in case or "load_environment" in case:
        shutil.copy(path, folder / "environment.py")
        shutil.copy(CORPUS / "samples.py", folder)

    options = {"timeout_seconds": case.get("TIMEOUT_SECONDS"), "quiet": True}
    if "TRAIN_CONFIG" not in case:
        return burnish.check_environment(
            folder, algorithm=case.get("ALGORITHM"), params=case.get("PARAMS"), **options
        )
    params = ", ".join(f"{name} = {value!r}" for name, value in case.get("PARAMS", {}).items())
    project.config.write_text(
        f"model = '{project.model}'\nalgorithm = '{case.get('ALGORITHM', 'grpo')}'\n"
        f"[environment]\nid = 'data'\nparams = {{ {params} }}\n"
        f"[train]\n{case['TRAIN_CONFIG']}\n"
    )
    return burnish.check_environment(project.config, **options)


def listing(report):
    lines = (f"{one.severity} {one.check}: {one.message}" for one in report.findings)
    return "\n".join(lines) or "There are no findings."


@cases("broken")
def test_a_broken_environment_is_reported(case, report):
    (expectation,) = SEVERITIES.keys() & case.keys()
    checks, severities = case[expectation], SEVERITIES[expectation]
    found = [one for one in report.findings if one.check in checks and one.severity in severities]

    assert found, listing(report)
    assert report.status in severities, listing(report)
    for finding in found:
        assert finding.message
        assert finding.mend
        assert finding.task or checks & SHOW_NO_TASK
        assert finding.text is not None or finding.check not in SHOW_TEXT  # it may be empty
        assert finding.scores or finding.check not in SHOW_SCORES


@cases("healthy")
def test_a_healthy_environment_passes(case, report):
    assert report.status == "pass", listing(report)
    if case.get("NOT_JUDGED"):
        assert "not-judged" in {finding.check for finding in report.findings}, listing(report)
