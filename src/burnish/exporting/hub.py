"""Uploads an export to the Hugging Face Hub, to a repository that is new or empty."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils._validators import validate_repo_id

from burnish.errors import BurnishError, InputError, shorten
from burnish.invocation import from_here

_LOG_IN = "Run `hf auth login` with a token that may write there, or set HF_TOKEN."


@dataclass(frozen=True)
class Repository:
    id: str
    is_public: bool

    def check(self) -> None:
        """Before the slow work. It creates nothing."""
        try:
            validate_repo_id(self.id)
            is_named = "/" in self.id
        except HFValidationError:
            is_named = False
        if not is_named:
            cause = f"{shorten(self.id)!r} cannot name a repository on the Hub."
            raise InputError(cause, where="--upload", mend="Write it as OWNER/NAME.")
        if not get_token():
            raise InputError("This machine is not logged in to the Hub.", mend=_LOG_IN)
        with self._explained(InputError, f"Check the network. {_LOG_IN}"):
            HfApi().whoami()
            try:
                self._check_existing()
            except RepositoryNotFoundError:
                return

    def upload(self, folder: Path) -> str:
        """Gives the repository's address."""
        mend = f"The export is whole, in {from_here(folder)}. Send it with `hf upload`"
        with self._explained(BurnishError, mend + ("." if self.is_public else " and --private.")):
            api = HfApi()
            url = api.create_repo(self.id, private=not self.is_public, exist_ok=True)
            self._check_existing()  # someone may have made it meanwhile
            api.upload_folder(repo_id=self.id, folder_path=folder, commit_message="Add the model")
        return str(url)

    def _check_existing(self) -> None:
        found = HfApi().model_info(self.id)
        if (found.private is True) == self.is_public:
            state, mend = ("private", "drop") if self.is_public else ("public", "add")
            raise InputError(
                f"The repository {self.id} exists, and is {state}. Nothing was uploaded.",
                where="--upload",
                mend=f"Name another, change its visibility on the Hub, or {mend} --public.",
            )
        if {file.rfilename for file in found.siblings or ()} - {".gitattributes"}:
            cause = f"The repository {self.id} already has files. Nothing was uploaded."
            raise InputError(cause, where="--upload", mend="Name a new or an empty one.")

    @contextmanager
    def _explained(self, kind: type[BurnishError], mend: str) -> Iterator[None]:
        try:
            yield
        except BurnishError:
            raise
        except Exception as error:  # the hub's client passes on its HTTP library's errors
            raise kind(f"Cannot upload to {self.id}: {shorten(error, 300)}", mend=mend) from None
