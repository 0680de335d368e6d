"""The models that are served, and the adapters that clients add and remove."""

import asyncio
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field

from burnish.errors import InputError, shorten
from burnish.model.lora import CONFIG_FILE, WEIGHTS_FILE, Adapter
from burnish.openai_api.errors import ApiError
from burnish.openai_api.fields import Body, Neutral
from burnish.openai_api.responses import Json
from burnish.serving.served import Served
from burnish.templates.choosing import TEMPLATE_FILE

MAX_ADAPTERS = 256

_Name = Annotated[str, Field(min_length=1, max_length=256)]


class LoadRequest(Body):
    NEUTRAL: ClassVar[Neutral] = {"load_inplace": (False,), "is_3d_lora_weight": (False,)}

    lora_name: _Name
    lora_path: Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=4096)]


class UnloadRequest(Body):
    lora_name: _Name


class Catalog:
    def __init__(
        self,
        base: Served,
        runs: Sequence[Served],
        folders: Sequence[Path],
        read: Callable[[str, Path], Served],
        forget: Callable[[Adapter], None],
    ) -> None:
        """Adapters may be `read` from under the `folders`. `forget` is told when one is gone."""
        self._base, self._folders, self._read, self._forget = base, folders, read, forget
        self._models = {one.name: one for one in (*runs, base)}
        self._loading: dict[str, asyncio.Event] = {}
        self._users = Counter[Served]()

    @property
    def adapters(self) -> int:
        return len(self._models) - 1

    def find(self, name: str) -> Served:
        if name not in self._models:
            cause = f"The model {shorten(name)!r} does not exist. /v1/models lists those that do."
            raise ApiError(404, cause, param="model", code="model_not_found")
        return self._models[name]

    def listed(self) -> list[Served]:
        """The base first, as in vLLM."""
        return sorted(self._models.values(), key=lambda one: one is not self._base)

    def card(self, model: Served, context: int, of_base: Mapping[str, str | None]) -> Json:
        card = {"id": model.name, "object": "model", "created": model.created}
        card |= {"owned_by": "burnish", "root": model.root, "max_model_len": context}
        return card | (
            {"parent": self._base.name} if model.adapter else {"parent": None, **of_base}
        )

    @contextmanager
    def using(self, name: str) -> Iterator[Served]:
        """It lasts until this ends, even if it is unloaded."""
        model = self.find(name)
        self._users[model] += 1
        try:
            yield model
        finally:
            self._users[model] -= 1
            self._release(model)

    async def load(self, name: str, path: str) -> None:
        while name in self._loading:  # "already loaded" must mean that it can be used
            await self._loading[name].wait()
        if name == self._base.name:
            raise ApiError(400, f"{name!r} is the base model's name.", param="lora_name")
        if name in self._models:
            cause = f"The lora adapter {name!r} has already been loaded. Use a new name."
            raise ApiError(400, cause, param="lora_name")
        if self.adapters + len(self._loading) >= MAX_ADAPTERS:
            raise ApiError(400, f"The server holds {MAX_ADAPTERS} adapters. Unload one first.")
        self._loading[name] = asyncio.Event()
        # A thread that ends: torch keeps a team of workers for each one that has called it.
        reader = ThreadPoolExecutor(1, thread_name_prefix="burnish-adapter")
        try:
            reading = reader.submit(lambda: self._read(name, self._permitted(path)))
            self._models[name] = await asyncio.wrap_future(reading)
        except InputError as error:
            raise ApiError.of(error, "lora_path") from None
        finally:
            reader.shutdown(wait=False)
            self._loading.pop(name).set()

    def unload(self, name: str) -> None:
        if name not in self._models or name == self._base.name:
            raise ApiError(404, f"The lora adapter {name!r} cannot be found.", param="lora_name")
        self._release(self._models.pop(name))

    def _release(self, model: Served) -> None:
        if not self._users[model]:
            del self._users[model]
            if model.adapter and self._models.get(model.name) is not model:
                self._forget(model.adapter)

    def _permitted(self, path: str) -> Path:
        """Nothing is told of what lies outside the folders, not even whether it exists."""
        if not self._folders:
            cause = "This server loads no adapters. Start it with --adapters FOLDER."
            raise ApiError(403, cause, param="lora_path")
        folder, roots = _real(Path(path)), list(map(_real, self._folders))
        files = [folder / name for name in (CONFIG_FILE, WEIGHTS_FILE, TEMPLATE_FILE)]
        if not all(any(map(_real(one).is_relative_to, roots)) for one in (folder, *files)):
            cause = f"{shorten(path, 200)!r} leads outside the folders given as --adapters."
            raise ApiError(403, cause, param="lora_path")
        if missing := [one.name for one in files[:2] if not os.path.isfile(one)]:  # noqa: PTH113
            cause = f"No adapter found at {shorten(path, 200)!r}: there is no {missing[0]}."
            raise ApiError(404, cause, param="lora_path")
        return folder


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises for a loop of links
