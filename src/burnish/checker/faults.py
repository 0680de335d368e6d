"""Episodes that got no score: crashes, reported errors, hangs and the like."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from burnish.checker.findings import Finding, Severity
from burnish.checker.scripts import GOLD
from burnish.checker.trials import Trial
from burnish.envs.episode import NO_ANSWER, Fault
from burnish.envs.scripted import NEVER_ASKED
from burnish.types import Task

_WRONG_IS_LOW = "An unscored reply is never trained against, so give a wrong one a low number."
_WORDING = {
    "crash": ("raised an error", f"Correct the code shown below. {_WRONG_IS_LOW}"),
    "missing-field": (
        "read a field that the row lacks",
        "Add the field to every row, or correct its name in the code.",
    ),
    "reported-error": ("reported an error or gave None", f"Mend the cause. {_WRONG_IS_LOW}"),
    "not-finite": ("gave no finite number", f"Return one for any reply. {_WRONG_IS_LOW}"),
    "hang": (
        "did not end",
        "Bound the loop or the wait shown below. If it is only slow, raise "
        "environment.timeout_seconds.",
    ),
    "malformed-message": ("made a malformed message", "Correct the message, as shown below."),
    "sandbox": ("lost its sandbox", "Mend the cause shown below."),
}


def find_faults(trials: Sequence[Trial], trains_on_reward: bool) -> Iterator[Finding]:
    """One finding for each kind. It fails where it would cost training much of its signal."""
    by_check = defaultdict(list)
    for trial in trials:
        if trial.fault and trial.fault != NO_ANSWER:
            by_check[check_of(trial.fault, trial.task, trials)].append(trial)
    golds = sum(trial.kind == GOLD for trial in trials)
    for check, faulty in by_check.items():
        on_gold = [trial for trial in faulty if trial.kind == GOLD]
        common_on_gold = 2 * len(on_gold) >= max(golds, 1)
        common_on_wrong = 3 * (len(faulty) - len(on_gold)) >= max(len(trials) - golds, 1)
        common = common_on_gold or common_on_wrong
        # Without the reward, sft still needs the environment to get through the gold.
        blocks_sft = any(trial.script.asked < len(trial.probe.replies) for trial in on_gold)
        severity: Severity = "fail" if (common if trains_on_reward else blocks_sft) else "warn"
        shown, (what, mend) = (on_gold or faulty)[0], _WORDING[check]
        kinds = ", ".join(dict.fromkeys(trial.kind for trial in faulty))
        message = f"The environment {what} in {len(faulty)} of {len(trials)} episodes, on: {kinds}."
        assert shown.fault
        if shown.fault == NEVER_ASKED:
            mend = "Call the policy."
        yield shown.finding(check, severity, message, mend, detail=shown.fault.text)


def check_of(fault: Fault, task: Task, trials: Sequence[Trial]) -> str:
    """A KeyError blames the row if another row has that key, or if any reply sets it off."""
    key = fault.missing_key
    if key is None or key in task.metadata:
        return fault.kind
    own = [trial.fault for trial in trials if trial.task is task]
    always = all(other and other.missing_key == key for other in own)
    elsewhere = any(key in trial.task.metadata for trial in trials)
    return "missing-field" if elsewhere or (always and len(own) > 1) else fault.kind
