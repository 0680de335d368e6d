"""How a server was asked to run, and what its jobs inherit from it."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from burnish.client.login import KEY_VARIABLE, LOCAL, SERVER_VARIABLE
from burnish.errors import shorten
from burnish.launch.slurm.commands import DEFAULTS as SBATCH_DEFAULTS
from burnish.redaction import secrets
from burnish.runs.folder import runs_root
from burnish.serving.address import ServerError

_MOST = {"--concurrency": 1024, "--max-models": 64, "--max-upload-mb": 10**7}
_GPU = re.compile(r"\d{1,3}|(GPU|MIG)-[\w/-]{1,80}", re.ASCII)
# Where things are, and how to compute. Any that looks like a secret is held back all the same.
_INHERITED = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "LC_*", "TZ", "TMPDIR", "PYTHONPATH"),
    *("XDG_CACHE_HOME", "LD_LIBRARY_PATH", "SSL_CERT_*", "*_CA_BUNDLE", "*_PROXY", "*_proxy"),
    *("HF_HOME", "HF_ENDPOINT", "HF_HUB_*", "HF_DATASETS_*", "TOKENIZERS_*", "TRANSFORMERS_*"),
    *("CUDA_*", "NCCL_*", "GLOO_*", "PYTORCH_*", "TORCH_*", "TRITON_*", "OMP_*", "MKL_*", "CC"),
    *("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_SACK_SOCKET", *SBATCH_DEFAULTS, "RAY_ADDRESS"),
    *("RAY_API_SERVER_ADDRESS", "MODAL_ENVIRONMENT", "WANDB_MODE", "WANDB_BASE_URL"),
    *("DOCKER_HOST", "DOCKER_CONTEXT", "CONTAINER_HOST", "XDG_RUNTIME_DIR"),
)
_LOGIN_IN_URL = re.compile(r"^(\w+://)?[^/]*@")


@dataclass(frozen=True)
class Settings:
    runs: Path
    data: Path
    concurrency: int
    gpus: tuple[str, ...]  # one for each place in the queue, or none
    max_models: int
    max_upload_bytes: int
    shared: tuple[str, ...]  # variables that the admin gives to every job

    @classmethod
    def checked(
        cls,
        data: str | os.PathLike[str] | None = None,
        concurrency: int | None = None,
        gpus: str | Sequence[str | int] | None = None,
        max_models: int = 2,
        max_upload_mb: int = 1000,
        share: str | Sequence[str] = (),
    ) -> "Settings":
        cards = () if gpus is None else _cards(gpus)
        if cards and concurrency not in (None, len(cards)):
            cause = "With --gpus, as many jobs run at once as there are GPUs."
            raise ServerError(cause, mend="Leave out --concurrency.")
        if data is not None and not os.fspath(data):
            raise ServerError("--data is empty.", mend="Name a folder.")
        shared = (share,) if isinstance(share, str) else tuple(share)
        for name in shared:
            if name not in os.environ or name == KEY_VARIABLE:  # not shown: it may be a value
                cause = "--share names a variable that is not set, or that holds a server's key."
                raise ServerError(cause, mend="Give the name alone, such as --share HF_TOKEN.")
        runs = runs_root().absolute()
        folder = runs / ".server" if data is None else Path(data).expanduser()
        return cls(
            runs=runs,
            data=Path(os.path.realpath(folder)),  # as a job sees it, and names it in errors
            concurrency=_count(
                "--concurrency", len(cards) or 1 if concurrency is None else concurrency
            ),
            gpus=cards,
            max_models=_count("--max-models", max_models),
            max_upload_bytes=_count("--max-upload-mb", max_upload_mb) * 10**6,
            shared=shared,
        )

    def variables(self) -> dict[str, str]:
        """All that a member's code is given of the server's environment."""
        hidden = secrets()  # by value, since two variables may hold the same one
        inherited = {
            name: value
            for name, value in os.environ.items()
            if any(fnmatchcase(name, pattern) for pattern in _INHERITED)
            and not (value in hidden or _LOGIN_IN_URL.match(value))
        }
        own = {"BURNISH_RUNS": str(self.runs), SERVER_VARIABLE: LOCAL}
        return inherited | {name: os.environ[name] for name in self.shared} | own


def _count(option: str, value: Any) -> int:
    if type(value) is not int or not 1 <= value <= _MOST[option]:
        mend = f"Use a whole number from 1 to {_MOST[option]:,}."
        raise ServerError(f"{option} cannot be {shorten(value)}.", mend=mend)
    return value


def _cards(gpus: str | Sequence[str | int]) -> tuple[str, ...]:
    cards = tuple(str(one).strip() for one in (gpus.split(",") if isinstance(gpus, str) else gpus))
    if not (cards and all(map(_GPU.fullmatch, cards)) and len({*cards}) == len(cards)):
        mend = "List each once, as in CUDA_VISIBLE_DEVICES: --gpus 0,1,2."
        raise ServerError(f"--gpus cannot be {shorten(gpus)!r}.", mend=mend)
    return cards
