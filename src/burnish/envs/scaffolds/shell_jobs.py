"""Small jobs for a shell, on files, text and broken scripts, each drawn from a list of words."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

Files = dict[str, str]


@dataclass(frozen=True)
class Job:
    wordings: Sequence[str]
    before: Files
    changes: dict[str, str | None]  # None removes a file. They are worked out without a shell.
    commands: Sequence[str]

    @property
    def after(self) -> Files:
        return {
            name: text for name, text in (self.before | self.changes).items() if text is not None
        }


class Dice(random.Random):
    def __init__(self, seed: str, words: Sequence[str]) -> None:
        super().__init__(seed)
        self._unused = self.sample(words, len(words))

    def words(self, count: int) -> list[str]:
        """None of them is given twice."""
        return [self._unused.pop() for _ in range(count)]

    def names(self, count: int) -> list[str]:
        return [f"{word}.{self.choice(['txt', 'md', 'log'])}" for word in self.words(count)]

    def phrases(self, count: int) -> list[str]:
        return [" ".join(self.words(2)) for _ in range(count)]

    def filled(self, names: Sequence[str]) -> Files:
        return {name: _text(self.phrases(1)) for name in names}


def _text(lines: Sequence[object]) -> str:
    return "".join(f"{line}\n" for line in lines)


def rename(dice: Dice) -> Job:
    old, new, other = dice.names(3)
    files = dice.filled([old, other])
    wordings = [f"Rename {old} to {new}.", f"{new} is the new name for {old}. Rename the file."]
    return Job(wordings, files, {old: None, new: files[old]}, [f"mv {old} {new}"])


def copy(dice: Dice) -> Job:
    (name, other), (folder,) = dice.names(2), dice.words(1)
    files = dice.filled([name, other])
    wordings = [
        f"Copy {name} into a new folder called {folder}.",
        f"Make a folder {folder}, and put a copy of {name} in it.",
    ]
    command = f"mkdir {folder} && cp {name} {folder}/"
    return Job(wordings, files, {f"{folder}/{name}": files[name]}, [command])


def delete(dice: Dice) -> Job:
    (folder,), (gone, kept) = dice.words(1), dice.sample(["tmp", "bak", "log", "old", "csv"], 2)
    doomed = [f"{folder}/{word}.{gone}" for word in dice.words(2)]
    files = dice.filled([*doomed, f"{folder}/{dice.words(1)[0]}.{kept}", f"keep.{gone}"])
    wordings = [
        f"Delete the .{gone} files in the folder {folder}.",
        f"The folder {folder} has some files that end in .{gone}. Remove them.",
    ]
    return Job(wordings, files, dict.fromkeys(doomed), [f"rm {folder}/*.{gone}"])


def join(dice: Dice) -> Job:
    first, second, out = dice.names(3)
    files = dice.filled([first, second])
    wordings = [
        f"Join {first} and {second}, in that order, into {out}.",
        f"Create {out}, with the text of {first} followed by that of {second}.",
    ]
    command = f"cat {first} {second} > {out}"
    return Job(wordings, files, {out: files[first] + files[second]}, [command])


def archive(dice: Dice) -> Job:
    names, (word, folder) = dice.names(3), dice.words(2)
    found = dice.choice(names)
    files = dice.filled([*names, f"{folder}/README"]) | {found: f"about the {word}\n"}
    wordings = [
        f"One file mentions {word}. Move it to the folder {folder}.",
        f"Find the file with the word {word} in it, and move it into {folder}.",
    ]
    changes = {found: None, f"{folder}/{found}": files[found]}
    return Job(wordings, files, changes, [f"grep -rl {word} .", f"mv {found} {folder}/"])


def count(dice: Dice) -> Job:
    (name, out), lines = dice.names(2), dice.words(dice.randint(3, 12))
    wordings = [
        f"Count the lines of {name}, and write only the number to {out}.",
        f"Put in {out} just the number of lines in {name}.",
    ]
    return Job(
        wordings, {name: _text(lines)}, {out: f"{len(lines)}\n"}, [f"wc -l < {name} > {out}"]
    )


def search(dice: Dice) -> Job:
    (name, out), (word,), is_wanted = dice.names(2), dice.words(1), dice.random() < 0.5
    lines = [*dice.phrases(3), *(f"{other} {word}" for other in dice.words(2))]
    dice.shuffle(lines)
    which, option = ("contain", "") if is_wanted else ("do not contain", "-v ")
    wordings = [
        f"Save the lines of {name} that {which} {word} to {out}.",
        f"Write {out}, with the lines that {which} {word} in {name}.",
    ]
    changes: dict[str, str | None] = {
        out: _text([one for one in lines if (word in one) == is_wanted])
    }
    return Job(wordings, {name: _text(lines)}, changes, [f"grep {option}{word} {name} > {out}"])


def order(dice: Dice) -> Job:
    (name, out), is_down = dice.names(2), dice.random() < 0.5
    numbers = [
        dice.randint(20, 99),
        dice.randint(100, 199),
        dice.randint(3, 9),
        dice.randint(10, 19),
    ]
    first, option = ("largest", "-nr") if is_down else ("smallest", "-n")
    wordings = [
        f"Sort the numbers in {name}, {first} first, into {out}.",
        f"Write to {out} the numbers from {name}, starting with the {first}.",
    ]
    ordered = _text(sorted(numbers, reverse=is_down))
    return Job(wordings, {name: _text(numbers)}, {out: ordered}, [f"sort {option} {name} > {out}"])


def ends(dice: Dice) -> Job:
    (name, out), lines, some = dice.names(2), dice.words(10), dice.randint(2, 7)
    end, tool, kept = dice.choice(
        [("first", "head", lines[:some]), ("last", "tail", lines[-some:])]
    )
    wordings = [
        f"Write the {end} {some} lines of {name} to {out}.",
        f"{out} should hold the {end} {some} lines of {name}. Create it.",
    ]
    command = f"{tool} -n {some} {name} > {out}"
    return Job(wordings, {name: _text(lines)}, {out: _text(kept)}, [command])


def column(dice: Dice) -> Job:
    name, (out,), place = f"{dice.words(1)[0]}.csv", dice.names(1), dice.randrange(3)
    rows = [dice.words(3) for _ in range(4)]
    wordings = [
        f"Save column {place + 1} of {name} to {out}.",
        f"Write to {out} the {['first', 'second', 'third'][place]} column of {name}.",
    ]
    files, command = {name: _text([*map(",".join, rows)])}, f"cut -d, -f{place + 1} {name} > {out}"
    return Job(wordings, files, {out: _text([row[place] for row in rows])}, [command])


def replace(dice: Dice) -> Job:
    (name,), (old, new, other) = dice.names(1), dice.words(3)
    wordings = [
        f"In {name}, replace every {old} with {new}.",
        f"{name} should say {new} wherever it says {old}. Fix it.",
    ]
    before, after = (_text([f"{word} and {word}", other, word]) for word in (old, new))
    return Job(wordings, {name: before}, {name: after}, [f"sed -i 's/{old}/{new}/g' {name}"])


def setting(dice: Dice) -> Job:
    name, keys = f"{dice.words(1)[0]}.conf", dice.words(3)
    key, (new, *values) = dice.choice(keys), dice.sample(range(10, 100), 4)
    old = dict(zip(keys, values, strict=True))
    wordings = [f"Set {key} to {new} in {name}.", f"In {name}, the value of {key} should be {new}."]
    before, after = (_text([f"{k}={v}" for k, v in one.items()]) for one in (old, old | {key: new}))
    commands = [f"cat {name}", f"sed -i 's/{key}={old[key]}/{key}={new}/' {name}"]
    return Job(wordings, {name: before}, {name: after}, commands)


def typo(dice: Dice) -> Job:
    name, (word,) = f"{dice.words(1)[0]}.sh", dice.words(1)
    right = dice.choice(["echo", "printf", "basename"])
    place = dice.randrange(len(right) - 1)
    wrong = right[:place] + right[place + 1] + right[place] + right[place + 2 :]
    wordings = [
        f"The script {name} has a misspelt command. Correct it.",
        f"{name} fails with 'command not found'. Fix the typo.",
    ]
    commands = [f"bash {name}", f"sed -i 's/{wrong}/{right}/' {name}"]
    return Job(wordings, {name: f"{wrong} {word}\n"}, {name: f"{right} {word}\n"}, commands)


FAMILIES: dict[str, tuple[Callable[[Dice], Job], ...]] = {
    "files": (rename, copy, delete, join, archive),
    "text": (count, search, order, ends, column),
    "fixes": (replace, setting, typo),
}
