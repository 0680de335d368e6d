"""Checks on all rows: their shape, and those that repeat or that are also held out."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence

from burnish.checker.findings import Finding
from burnish.checker.forms import Form
from burnish.checker.scripts import GOLD, OTHER, answer_of, gold_script
from burnish.checker.trials import Bench, Probe, Trial, last_asked
from burnish.envs.scripted import questions_for
from burnish.envs.task_images import labelled_input
from burnish.errors import InputError
from burnish.images.parts import without_image_data
from burnish.messages import gold_messages, is_message, tidy_messages
from burnish.types import Task, as_text

_CONFIRMED = 3  # suspects that are played, since an environment may add to a task's input


def find_misshapen(tasks: Sequence[Task]) -> Iterator[Finding]:
    flawed = [(task, error) for task in tasks if (error := _shape_error(task))]
    for task, error in flawed[:1]:
        message = f"{len(flawed):,} of {len(tasks):,} tasks are malformed. {error.cause}"
        yield Finding(
            check="malformed-message",
            severity="fail",
            message=message,
            mend=error.mend,
            task=task.where,
        )


def _shape_error(task: Task) -> InputError | None:
    try:
        if isinstance(task.input, list) and any(map(is_message, task.input)):
            tidy_messages(task.input)
        if isinstance(task.output, list | dict):
            gold_messages(task.output)
    except InputError as error:
        return error
    return None


async def find_conflicts(
    bench: Bench, tasks: Sequence[Task], form: Form, by_score: bool
) -> AsyncIterator[Finding]:
    """Rows that look the same to the model, and want different answers."""
    twins = defaultdict(list)
    for task in tasks:
        twins[folded(labelled_input(task))].append(task)
    pairs = []
    for first, *rest in (group for group in twins.values() if len(group) > 1):
        answer = folded(answer_of(first))
        rivals = (task for task in rest if answer and folded(answer_of(task)) not in (answer, ""))
        if rival := next(rivals, None):
            pairs.append((first, rival))
    for first, rival in pairs[:_CONFIRMED]:
        if not await _open_alike(bench, first, rival):
            continue
        own, swapped = gold_script(rival, form), gold_script(first, form)
        trials = await bench.play([Probe(rival, GOLD, own), Probe(rival, OTHER, swapped)])
        # Over several turns or through tools, the model can find out which task it has.
        if len(trials) < 2 or not all(trial.is_one_turn for trial in trials):
            continue
        if not by_score or trials[0].score != trials[1].score:
            yield trials[1].finding(
                "conflicting-duplicates",
                "warn",
                f"{len(pairs):,} input(s) are repeated with different answers. This one is also "
                f"{first.where}.",
                "Keep one answer for each input, or put what tells them apart into the prompt.",
                {"its own answer": trials[0].score, "its twin's answer": trials[1].score},
            )
            return


def find_one_prompt(trials: Sequence[Trial]) -> Iterator[Finding]:
    """Rows that differ, in an environment that does not pass the difference on."""
    golds = [trial for trial in trials if trial.kind == GOLD]
    if not golds or not all(trial.is_one_turn for trial in trials):
        return
    prompts = {folded(trial.script.questions[0].messages) for trial in golds}
    if len(prompts) == 1 and len({folded(answer_of(trial.task)) for trial in golds}) > 2:
        message = f"All {len(golds)} tasks tried get the same prompt, but their answers differ."
        mend = "Put the task's input into the prompt."
        yield golds[0].finding("conflicting-duplicates", "fail", message, mend)


async def find_overlap(
    bench: Bench, train: Sequence[Task], dev: Sequence[Task]
) -> AsyncIterator[Finding]:
    trained = defaultdict(list)
    for task in train:
        trained[folded(labelled_input(task))].append(task)
    pairs = []
    for task in dev:
        same = trained.get(folded(labelled_input(task)), ())
        if twin := next((other for other in same if _hide_alike(task, other)), None):
            pairs.append((task, twin))
    for task, twin in pairs[:_CONFIRMED]:
        if prompt := await _open_alike(bench, task, twin):
            yield Finding(
                check="overlap",
                severity="warn",
                message=f"{len(pairs):,} of {len(dev):,} held-out tasks are also trained on, which "
                f"flatters the result. This one is also {twin.where}.",
                mend="Take them out of one of the two splits.",
                task=task.where,
                prompt=prompt,
            )
            return


def folded(value: object) -> str:
    """The same for texts, or conversations, that differ only in case or spacing."""
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        value = without_image_data(value)
        value = " ".join(f"{as_text(part)} " for item in value for part in item.values())
    return " ".join(as_text(value).casefold().split())


def _hide_alike(task: Task, other: Task) -> bool:
    """Games may all open alike, and differ only in a secret."""
    if task.output is None or other.output is None:
        return task.metadata == other.metadata
    return folded(task.output) == folded(other.output)


async def _open_alike(bench: Bench, task: Task, other: Task) -> str | None:
    """The prompt, if the model sees the same one in both."""
    first, second = [(await questions_for(bench.host, one))[0] for one in (task, other)]
    alike = first and second and folded(first[0].messages) == folded(second[0].messages)
    return last_asked(first[0]) if alike else None
