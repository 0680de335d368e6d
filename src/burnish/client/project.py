"""A config with the files that it names, laid out on the server as they are here."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from burnish.client.bundle import Bundle
from burnish.client.connection import Connection, route
from burnish.client.origin import Origin
from burnish.client.packing import Packer, Parcel, TooLarge
from burnish.client.transfer import LocalEnvironment, upload
from burnish.client.wire import RunSettings
from burnish.config import paths
from burnish.config.schema import Config
from burnish.config.source import ConfigSource
from burnish.envs.loader import HARBOR
from burnish.errors import InputError, shorten
from burnish.redaction import secret_in
from burnish.runs.folder import ADAPTER_CONFIG
from burnish.runs.reference import find_adapter, is_name, owner_of
from burnish.templates.choosing import TEMPLATE_FILE
from burnish.training.borrowing import ADAPTER_FILES
from burnish.training.progress import Say

_PREFIXES = (HARBOR, "verifiers:")
_ADAPTER_KEYS = ("train.init_from_adapter", "train.teacher_model")
_UNSAVED = "config-from-python.toml"


class Project:
    """A path that exists here is sent, unless it is a whole model. Any other is the server's."""

    def __init__(self, server: Connection, say: Say) -> None:
        self._server, self._say = server, say
        self._packer, self._parcel = Packer(server.caller.max_upload_bytes), Parcel()
        self._environments: dict[Path, LocalEnvironment] = {}
        self._rewritten: list[Path] = []

    def take(self, key: str, value: Any, home: Path, *others: Path) -> Any:
        """The value for the server. A relative path starts at `home`, or else at `others`."""
        if isinstance(value, Mapping):
            is_params = "params" in key.split(".")  # where None is a value, and not an unset key
            stated = [name for name in value if is_params or value[name] is not None]
            inner = {name: f"{key}.{name}".lstrip(".") for name in stated}
            return {name: self.take(inner[name], value[name], home, *others) for name in inner}
        if isinstance(value, list | tuple):
            return [self.take(key, one, home, *others) for one in value]
        if not isinstance(value, str | os.PathLike):
            return value
        text = os.fspath(value)
        taken = (self._take(key, text, absolute(folder)) for folder in (home, *others))
        return next(filter(None, taken), text)

    def take_typed(self, key: str, value: str, home: Path) -> str:
        """A path on the command line starts at the current folder."""
        prefix, place = _split(value)
        if not (path := _found(place, Path())) or self._is_also_a_run(key, value, Path()):
            return value
        return str(self.take(key, f"{prefix}{path}", home))

    def take_config(
        self, source: ConfigSource, settings: Mapping[str, Any], loaded: Iterable[Config]
    ) -> Path:
        """Gives its file. One from Flash may name no environment until it is `loaded`."""
        taken = self.take("", settings, source.folder)
        for config in loaded:
            if config.environment and config.environment.id in (".", ".."):
                self.take("environment.id", config.environment.id, source.folder)
        return self.write(source, taken)

    def write(self, source: ConfigSource, settings: Mapping[str, Any]) -> Path:
        """Last, since the file as it is on disk may have been taken with a folder."""
        file, text = absolute(source.path or Path(_UNSAVED)), source.text
        try:
            if not source.path or settings != source.settings:
                text = tomli_w.dumps(settings)
                self._rewritten.append(file)
            self._parcel.put(file, text.encode())
        except (TypeError, ValueError) as error:
            cause = f"A server takes only what TOML can hold: {shorten(error)}."
            raise InputError(cause, mend="Use text, numbers, lists and tables.") from None
        check_no_secret(text)
        return file

    def send(self, entry: Path, publish: bool) -> tuple[Bundle, Origin]:
        """With `publish`, each environment gets a version that others can use."""
        places = [*self._parcel.files, *self._parcel.folders]
        root = Path(os.path.commonpath([path.parent for path in places]))
        top = root.name or "project"  # an environment may be named after it
        for warning in self._packer.warnings():
            self._say(f"warning: {warning}")
        for environment in self._environments.values() if publish else ():
            self._say(f"Pushed {environment.push(self._server, self._say).id}.")
        upload(self._server, self._parcel, self._say)
        bundle = self._parcel.bundle(self._parcel.names(root, top), absolute(entry))
        return bundle, Origin(root, top, self._parcel.files, self._rewritten)

    def _take(self, key: str, value: str, home: Path) -> str | None:
        """None unless it names something of this machine."""
        if paths.ENVIRONMENT_KEYS.fullmatch(key):
            return self._environment(value, home)
        if paths.MODEL_KEYS.fullmatch(key):
            return self._model(key, value, home)
        if paths.FILE_KEYS.fullmatch(key):
            return self._file(value, home)
        if key in paths.FUNCTION_KEYS and ":" in value:
            place, _, name = value.rpartition(":")
            if not place.endswith(".py"):
                return self._file(f"{place.replace('.', '/')}.py", home) and value
            return (file := self._file(place, home)) and f"{file}:{name}"
        return None

    def _environment(self, value: str, home: Path) -> str | None:
        prefix, place = _split(value)
        if not (path := _found(place, home)):
            return None
        if path not in self._environments:
            try:
                environment = LocalEnvironment(path, self._packer, prefix == HARBOR)
            except TooLarge:
                if not Path(place).is_absolute():
                    raise
                self._say(f"{place} is too large to send, so the server looks for it there.")
                return value
            self._environments[path] = environment
            self._add([environment.parcel])
        return prefix + _relative(place, path, home)

    def _model(self, key: str, value: str, home: Path) -> str | None:
        path = absolute(home / os.path.expanduser(value))  # noqa: PTH111 (it allows any ~user)
        if self._is_also_a_run(key, value, home):
            return value
        if key != "model" and (_found(ADAPTER_CONFIG, path) or owner_of(str(path))):
            return self._adapter(path, home)
        if not _found("config.json", path):
            return None
        if str(path) != value:
            self._say(f"Models are not sent, so the server looks for {value} at {path}.")
        return str(path)

    def _adapter(self, path: Path, home: Path) -> str:
        folder = absolute((found := find_adapter(str(path))).folder)
        files = filter(None, (_found(name, folder) for name in (*ADAPTER_FILES, TEMPLATE_FILE)))
        self._add(map(self._packer.pack, files))
        if found.run:
            self._say(
                f"warning: of the run {found.run.name!r}, only the adapter is sent. The server "
                "does not learn its system message, its limits or what it was trained on."
            )
        place = os.path.relpath(folder, home)
        could_be_a_run = is_name(place, with_step=True)  # which would come first
        return f"./{place}" if could_be_a_run else place

    def _is_also_a_run(self, key: str, value: str, home: Path) -> bool:
        """A run's name comes before a folder's, as it does locally. An export often has both."""
        name = value.partition("/")[0]
        if not (key in _ADAPTER_KEYS and is_name(value, with_step=True) and _found(name, home)):
            return False
        try:
            self._server.call("GET", route("runs", name, "settings"), RunSettings)
        except InputError:
            return False
        self._say(f"Using the server's run {value}. For the folder here, write ./{value}.")
        return True

    def _file(self, value: str, home: Path) -> str | None:
        if not ((path := _found(value, home)) and path.is_file()):
            return None
        self._add([self._packer.pack(path)])
        return _relative(value, path, home)

    def _add(self, parcels: Iterable[Parcel]) -> None:
        for parcel in parcels:
            self._parcel.add(parcel)


def check_no_secret(settings: Any) -> None:
    if name := secret_in(settings):
        cause = f"The config holds the value of {name}, which the whole team could read."
        raise InputError(cause, mend="Take it out, and list the variable in its secrets.")


def check_places(config: Config) -> None:
    """Of a run. Its project is laid out afresh for each job, so nothing can be kept there."""
    folder = config.tensorboard and config.tensorboard.folder
    if folder and not folder.startswith(("/", "~")):
        raise InputError(
            "TensorBoard's files would be written on the server, in a folder that is not kept.",
            key="tensorboard.folder",
            mend="Remove it, for the run's own tensorboard/, or give an absolute path there.",
        )


def absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (without "..", and with its links)


def _split(id_: str) -> tuple[str, str]:
    prefix = next(filter(id_.startswith, _PREFIXES), "")
    return prefix, id_.removeprefix(prefix)


def _found(value: str, home: Path) -> Path | None:
    path = home / os.path.expanduser(value)  # noqa: PTH111 (it allows any ~user)
    return absolute(path) if value and os.path.exists(path) else None  # noqa: PTH110 (no error)


def _relative(written: str, path: Path, home: Path) -> str:
    """As it was written, if that leads straight there."""
    direct = os.path.relpath(path, home)
    return written if Path(written) == Path(direct) else direct
