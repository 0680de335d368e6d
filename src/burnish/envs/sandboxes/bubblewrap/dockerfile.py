"""Reads a Dockerfile's instructions, and their words."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from burnish.envs.sandboxes.protocol import BadEnvironment
from burnish.errors import shorten

_HEREDOC = re.compile(r"""(?:^|(?<=\s))\d*<<(-?)[ \t]*(["']?)([A-Za-z_][\w.-]*)\2""")
_QUOTED = re.compile(r""""(?:\\.|[^"\\])*"|'[^']*'|\(\(.*?\)\)""")  # or arithmetic
_FLAG = re.compile(r"--([\w-]+)(?:=(\S*))?\s*")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?:(:?)([-+])((?:[^${}]|\$\w+|\$\{\w+\})*))?\})")
_PIECE = re.compile(r"""\s+|'[^']*'|"(?:\\.|[^"\\])*"|\\.|\$\{(?:[^{}]|\{\w+\})*\}|\$\w+|.""")


@dataclass(frozen=True)
class Heredoc:
    name: str
    text: str
    is_literal: bool


@dataclass(frozen=True)
class Instruction:
    name: str
    flags: dict[str, str]
    text: str
    heredocs: list[Heredoc]
    where: str

    def refusal(self, what: str, mend: str = "") -> BadEnvironment:
        return BadEnvironment(
            f"bubblewrap cannot honour {what}.",
            where=self.where,
            mend=mend or 'Remove it, or use the "docker" or "podman" sandbox.',
        )

    def as_list(self) -> list[str] | None:
        """Its arguments, if they are written as JSON."""
        try:
            value = json.loads(self.text)
        except (ValueError, RecursionError):
            return None
        is_words = isinstance(value, list) and all(isinstance(one, str) for one in value)
        return value if is_words else None

    def words(self, variables: Mapping[str, str]) -> list[str]:
        """Unquoted and expanded. As in Docker, a variable's value is never split."""
        words: list[str] = []
        is_within = False
        for piece in _PIECE.findall(self.text):
            if piece in ("'", '"'):
                raise self.refusal("a quote that is not closed", "Close it.")
            if not piece.isspace():
                words += [] if is_within else [""]
                words[-1] += self._unquoted(piece, variables)
            is_within = not piece.isspace()
        return words

    def expand(self, text: str, variables: Mapping[str, str]) -> str:
        def value_of(found: re.Match[str]) -> str:
            if escaped := found["escaped"]:
                return escaped
            if not (use := _VARIABLE.fullmatch(found[0])):
                raise self.refusal(f"the substitution {shorten(found[0])}")
            value, (_, _, colon, sign, other) = variables.get(use[1] or use[2]), use.groups()
            is_set = bool(value) if colon else value is not None
            takes_other = sign == ("+" if is_set else "-")
            return self.expand(other, variables) if takes_other else value or ""

        uses = r"""\\(?P<escaped>[$"\\])|\$\w+|\$\{(?:[^{}]|\{\w+\})*\}"""
        return re.sub(uses, value_of, text)

    def _unquoted(self, piece: str, variables: Mapping[str, str]) -> str:
        match piece[0]:
            case "'":
                return piece[1:-1]
            case '"':
                return self.expand(piece[1:-1], variables)
            case "\\":
                return piece[-1]
        return self.expand(piece, variables)


def instructions(text: str, name: str) -> Iterator[Instruction]:
    lines = iter(enumerate(text.split("\n"), start=1))
    for number, line in lines:
        where = f"{name}:{number}"
        if number <= 2 and re.fullmatch(r"#\s*escape\s*=\s*`\s*", line, re.IGNORECASE):
            raise Instruction("", {}, "", [], where).refusal("the escape directive")
        if _is_skipped(line):
            continue
        while line.rstrip().endswith("\\"):
            following = next((one for _, one in lines if not _is_skipped(one)), "")
            line = line.rstrip()[:-1] + following
        keyword, rest = [*line.split(None, 1), "", ""][:2]
        flags, rest = {}, rest.strip()
        while flag := _FLAG.match(rest):
            flags[flag[1]], rest = flag[2] or "", rest[flag.end() :]
        instruction = Instruction(keyword.upper(), flags, rest, [], where)
        if instruction.name in ("RUN", "COPY", "ADD") and instruction.as_list() is None:
            instruction.heredocs.extend(_heredocs(instruction, lines))
        yield instruction


def _is_skipped(line: str) -> bool:
    return not line.strip() or line.lstrip().startswith("#")


def _heredocs(instruction: Instruction, lines: Iterator[tuple[int, str]]) -> Iterator[Heredoc]:
    quoted = [range(*found.span()) for found in _QUOTED.finditer(instruction.text)]
    for opening in _HEREDOC.finditer(instruction.text):
        if any(opening.start() in span for span in quoted):
            continue
        strips_tabs, quote, name = opening.groups()
        body = ""
        for _, line in lines:
            if (line := line.lstrip("\t") if strips_tabs else line) == name:
                break
            body += f"{line}\n"
        else:
            raise instruction.refusal(f"<<{name}, which never ends", f"Add a line {name}.")
        yield Heredoc(name, body, bool(quote))
