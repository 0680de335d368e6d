"""A project in each released format. The fixtures are never made again: they must go on opening."""

import shutil
from pathlib import Path

import pytest

import burnish
from burnish.runs.folder import FORMAT_VERSION

FORMATS = sorted(Path(__file__).with_name("fixtures").glob("format_*"))


@pytest.mark.parametrize("stored", FORMATS, ids=lambda path: path.name)
def test_a_stored_run_opens_whole_and_goes_on(project, stored):
    shutil.copytree(stored, project.folder, dirs_exist_ok=True)
    run = burnish.Run("job")
    assert (run.status().state, run.status().step) == ("done", 2)
    assert [(one.step, one.whole, one.score) for one in run.checkpoints()] == [(2, True, 4)]
    assert len(list(run.rollouts())) == 8
    assert burnish.train("job.toml", quiet=True).tuned.score == 4

    before = project.lines()
    assert burnish.train("job.toml", overrides={"train.max_steps": 3}, quiet=True).steps == 3
    assert project.lines()[:2] == before
    assert "Resuming after step 2." in run.log()


def test_the_format_that_is_written_has_a_fixture():
    assert FORMATS[-1].name == f"format_{FORMAT_VERSION}"
