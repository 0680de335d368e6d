"""Whether a config's model sees images, and warnings where it and the data do not agree."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from burnish.config.schema import Config
from burnish.envs.data.names import IMAGE_PLACES, IMAGES, fold, folded
from burnish.errors import InputError
from burnish.images.files import looks_like_image
from burnish.images.parts import PLACE
from burnish.images.sight import Sight

if TYPE_CHECKING:
    from burnish.training.problems import Problem

_COLUMNS = folded(*IMAGES, *IMAGE_PLACES)


def sight_of(config: Config, root: Path) -> Sight:
    """Without torch. A fault of the model is left for the plan to report, after the data's."""
    from huggingface_hub import try_to_load_from_cache

    from burnish.model.source import ModelSource

    source = None
    with suppress(ValueError, OSError):  # it is no Hub id
        cached = try_to_load_from_cache(config.model, "config.json", revision=config.revision)
        if isinstance(cached, str) and not (root / config.model).is_dir():
            source = ModelSource(config.model, Path(cached).parent)
    with suppress(InputError):
        source = source or ModelSource.find(config.model, config.revision, root)
        if "vision_config" in source.read_json("config.json"):
            return "images"
    return "text"


def unseen_images(problems: "Sequence[Problem]", sees: bool, has_options: bool) -> Iterator[str]:
    if not sees:
        if rows := sum(any(fold(name) in _COLUMNS for name in _columns(p)) for p in problems):
            yield f"The model reads only text, so it does not see the images of {rows:,} row(s)."
    elif not any(map(_shows_image, problems)):
        signs = (f"{p.task.where} has {sign}" for p in problems for sign in _signs(p))
        if sign := next(signs, "image_processor is set" if has_options else None):
            yield (
                f"No training task shows the model an image, although {sign}. Unless a later turn "
                "shows one, put images in a column called `image`, or in a message's parts."
            )


def _shows_image(problem: "Problem") -> bool:
    in_gold = any(min(turn.prompt, default=0) < 0 for turn in problem.answers)
    return in_gold or any("images" in message for message in problem.opening.messages)


def _columns(problem: "Problem") -> list[str]:
    return [str(name) for name, cell in problem.task.metadata.items() if looks_like_image(cell)]


def _signs(problem: "Problem") -> Iterator[str]:
    yield from (f"what looks like one in {name!r}" for name in _columns(problem))
    for text in (message["content"] for message in problem.opening.messages):
        if PLACE in text:
            yield f"{PLACE} in its prompt"
        elif looks_like_image(text) and len(text.split()) == 1:
            yield "an image's name for its prompt"
