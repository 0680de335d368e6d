"""How a gold output becomes a reply. It is often stored bare, although the prompt asks for more."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from burnish.envs.episode import Question
from burnish.types import as_text

_MOST_FORMS = 8
_HOLE = "\0"
# What a prompt may mention, and the wrapping that it then asks for.
_MENTIONS = (
    (r"\\boxed", r"\\boxed{" + _HOLE + "}"),
    (r"####", f"#### {_HOLE}"),
    (r"(?i)\b((?:final )?(?:answer|label|result|guess|choice)|final):", rf"\1: {_HOLE}"),
    (r"(?i)(the (?:final )?answer is)", rf"\1 {_HOLE}"),
    (r"""["'`]([A-Z]\w*:?) [<\[.…A-Z]""", rf"\1 {_HOLE}"),
    (r"```(\w*)", rf"```\1\n{_HOLE}\n```"),
    (r"\[\[|double (?:square )?brackets", f"[[{_HOLE}]]"),
    (r"square brackets", f"[{_HOLE}]"),
)
_WORKED = re.compile(r"(?s).+(?:####\s*(.+)|\\boxed\{(.+)\}\W*)")


def _final_answer(output: Any) -> str:
    """Of a worked solution, or the first of several that are accepted."""
    if isinstance(output, list) and output:
        return as_text(output[0])
    worked = _WORKED.fullmatch(as_text(output))
    return (worked[1] or worked[2]).strip() if worked else as_text(output)


@dataclass(frozen=True)
class Form:
    pattern: str = _HOLE
    read: Callable[[Any], str] = as_text

    def around(self, answer: str) -> str:
        return self.pattern.replace(_HOLE, answer)

    def of(self, output: Any) -> str:
        return self.around(self.read(output))


def forms_to_try(opening: Question, output: Any) -> list[Form]:
    """The output as it stands comes first."""
    prompt = "\n".join(message["content"] for message in opening.messages)
    mentioned = (m.expand(form) for said, form in _MENTIONS for m in re.finditer(said, prompt))
    patterns = list(dict.fromkeys([_HOLE, *_tagged(prompt), *_as_json(prompt), *mentioned]))
    if _final_answer(output) == as_text(output):
        return [Form(pattern) for pattern in patterns][:_MOST_FORMS]
    return [Form(), *(Form(pattern, _final_answer) for pattern in patterns)][:_MOST_FORMS]


def _tagged(prompt: str) -> Iterator[str]:
    """The last tag alone, and then after all the others, which hold reasoning."""
    if tags := list(dict.fromkeys(re.findall(r"<(\w+)>", prompt))):
        *others, last = sorted(tags, key=lambda tag: tag.lower() == "answer")
        yield f"<{last}>{_HOLE}</{last}>"
        yield "".join(f"<{tag}>\nSo.\n</{tag}>\n" for tag in others) + f"<{last}>{_HOLE}</{last}>"


def _as_json(prompt: str) -> Iterator[str]:
    """The object that the prompt shows, with the answer under each key in turn."""
    shown = re.search(r"\{[^{}]*\}", prompt)
    quoted = dict(re.findall(r'"(\w+)"\s*:\s*("?)', shown[0])) if shown else {}
    for key in reversed(quoted):
        filled = json.dumps({name: "ANSWER" if name == key else "So." for name in quoted})
        yield filled.replace('"ANSWER"', f"{quoted[key]}{_HOLE}{quoted[key]}")
