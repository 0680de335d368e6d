"""Calls a user's load_environment(), and notices params that its **kwargs would swallow."""

import ast
import difflib
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from burnish.envs.params import UnreadParam, check_params, unknown_param
from burnish.envs.user_code import blaming, source_code
from burnish.errors import InputError, shorten

_LIKENESS = 0.75  # of a misspelling to its word, as difflib measures it
_UNEXPECTED = re.compile(r"unexpected keyword argument '([^']*)'")


@dataclass(frozen=True)
class Factory:
    function: Callable[..., Any]
    path: Path

    @cached_property
    def named(self) -> dict[str, inspect.Parameter]:
        return named_parameters(self.function)

    def accepts(self, name: str) -> bool:
        return name in self.named or takes_any_keyword(self.function)

    def call(self, params: Mapping[str, Any], besides: Collection[str] = ()) -> Any:
        """`besides` are names that the caller reads itself, and so are never mistakes."""
        params = {k: v for k, v in params.items() if self.accepts(k) or k not in besides}
        self._check(params, besides)
        with blaming(self.path, "load_environment()"):
            try:
                return self.function(**params)
            except TypeError as error:  # perhaps from a class that **kwargs were handed on to
                refused = _UNEXPECTED.search(str(error))
                if refused and refused[1] in params.keys() - {*self.named, *besides}:
                    raise unknown_param(refused[1], self._names_in_code() - {refused[1]}) from None
                raise

    def warnings(self, params: Collection[str], besides: Collection[str] = ()) -> Iterator[str]:
        """Params that seem to do nothing. Ask after the call, which may import more code."""
        for name in (name for name in params if name not in {*self.named, *besides}):
            if self._keys_read is not None:
                if name not in self._keys_read:
                    yield UnreadParam(
                        f"The param {shorten(name)!r} is never read by load_environment()."
                    )
            elif not any(_mentions(code, name) for code in source_code(self.path)) and (
                meant := _near_miss(name, self._names_in_code())
            ):
                yield UnreadParam(
                    f"The param {shorten(name)!r} is not in the code. Did you mean {meant!r}?"
                )

    def _check(self, params: Mapping[str, Any], besides: Collection[str]) -> None:
        if not takes_any_keyword(self.function):
            check_params(params, {*self.named, *besides})
        missing = [n for n, p in self.named.items() if p.default is p.empty and n not in params]
        known = {*self.named, *besides, *(self._keys_read or ())}
        for name in (name for name in params if name not in known):
            if meant := _near_miss(name, missing if self._keys_read is None else known):
                raise unknown_param(name, [meant])
        if missing:
            settings = ", ".join(f"{name} = …" for name in missing)
            raise InputError(
                f"load_environment() needs a value for {', '.join(missing)}.",
                where=str(self.path),
                mend=f"Add params = {{ {settings} }} under [environment], or give a default.",
            )

    @cached_property
    def _keys_read(self) -> set[str] | None:
        """Every key that the function takes from its **kwargs, or None if there is no telling."""
        definition = _definition(self.function)
        if definition is None or definition.args.kwarg is None:
            return None
        name, nodes = definition.args.kwarg.arg, list(ast.walk(definition))
        keys = [key for table, key in _lookups(nodes) if getattr(table, "id", None) == name]
        uses = [n for n in nodes if isinstance(n, ast.Name) and n.id in (name, "locals", "vars")]
        return set(keys) if len(keys) == len(uses) else None

    def _names_in_code(self) -> set[str]:
        """What a param that is handed on might be called: an argument, a field or a key."""
        nodes = [node for code in source_code(self.path) for node in _nodes(code)]
        classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
        fields = [f.target for one in classes for f in one.body if isinstance(f, ast.AnnAssign)]
        signatures = [node for node in nodes if isinstance(node, ast.arguments)]
        return {
            *(key for _, key in _lookups(nodes)),
            *(field.id for field in fields if isinstance(field, ast.Name)),
            *(arg.arg for one in signatures for arg in one.args + one.kwonlyargs),
        } - {"self", "split", "task", "policy"}


def named_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())


def _near_miss(name: str, options: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower(), sorted(options), 1, _LIKENESS)), None)


def _mentions(code: bytes, name: str) -> bool:
    return bool(re.search(rf"\b{re.escape(name)}\b", code.decode(errors="replace")))


def _nodes(code: bytes) -> list[ast.AST]:
    with suppress(SyntaxError, ValueError):  # a sibling may be a compiled module
        return list(ast.walk(ast.parse(code)))
    return []


def _definition(function: Callable[..., Any]) -> ast.FunctionDef | None:
    if not inspect.isfunction(function) or not Path(function.__code__.co_filename).is_file():
        return None
    code = function.__code__
    for node in _nodes(Path(code.co_filename).read_bytes()):
        # A decorated function's code starts at its decorator, so it is rightly never found.
        if isinstance(node, ast.FunctionDef) and node.lineno == code.co_firstlineno:
            return node
    return None


def _lookups(nodes: list[ast.AST]) -> Iterator[tuple[ast.expr, str]]:
    """(table, key) of each table["key"], table.get("key") and "key" in table."""
    for node in nodes:
        match node:
            case (
                ast.Subscript(table, ast.Constant(str(key)))
                | ast.Compare(ast.Constant(str(key)), [ast.In() | ast.NotIn()], [table])
                | ast.Call(
                    ast.Attribute(table, "get" | "pop" | "setdefault"), [ast.Constant(str(key)), *_]
                )
            ):
                yield table, key
