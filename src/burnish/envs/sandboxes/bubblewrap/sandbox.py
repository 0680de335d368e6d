"""The bubblewrap sandbox."""

from dataclasses import replace
from pathlib import Path

from burnish.envs.sandboxes.bubblewrap.building import built
from burnish.envs.sandboxes.bubblewrap.layers import bare
from burnish.envs.sandboxes.bubblewrap.machine import Machine
from burnish.envs.sandboxes.bubblewrap.runtime import Runtime
from burnish.envs.sandboxes.protocol import BadEnvironment
from burnish.errors import shorten


class Bubblewrap(Runtime):
    async def start(self) -> None:
        machine, image = Machine.find(), self.recipe.image
        if isinstance(image, str):
            raise BadEnvironment(
                f"bubblewrap cannot run the image {shorten(image)!r}.",
                mend="Choose docker, podman or modal, or give the Path of a Dockerfile's folder.",
            )
        if isinstance(image, Path):
            await self._start_over(await built(machine, image, self.recipe))
        else:
            self.recipe = replace(self.recipe, workdir=self.recipe.workdir or "/app")
            await self._start_over(bare(machine))
        await self._make_workdir()
