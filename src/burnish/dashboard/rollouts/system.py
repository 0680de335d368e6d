"""The system message of a page's groups. An episode of one turn is stored without it."""

from collections.abc import Iterable

from burnish.dashboard.readings import noting_damage
from burnish.dashboard.rollouts.groups import Group
from burnish.envs.frozen.members import records_of
from burnish.runs.folder import RunFolder


def system_messages(run: RunFolder, groups: Iterable[Group]) -> dict[tuple[int, int], str]:
    """By step and group, for those whose prompt does not show it already."""
    found = {}
    with noting_damage(run, []):  # the replies are worth showing without
        manifest = run.manifest()
        environments = records_of(manifest["environment"])
        for group in groups:
            own = environments.get(group.environment or "", {})
            system, first = manifest.get("system") or own.get("system"), group.prompt[0]
            if isinstance(system, str) and not (first.role == "system" and system in first.text):
                found[group.step, group.number] = system
    return found
