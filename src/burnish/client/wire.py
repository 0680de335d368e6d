"""What passes between a client and the team server."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from burnish.client.bundle import MAX_FILES, Bundle, Digest, Strict
from burnish.config.section import Text
from burnish.errors import BurnishError, InputError, RunError
from burnish.exporting.result import Dtype, Format
from burnish.runs.status import State

Role = Literal["read-only", "member", "admin"]  # each may do all that those before it may
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$")]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,127}$")]
Value = Annotated[str, Field(pattern=r"^[^\x00]*$", max_length=2**15)]
Texts = Annotated[list[Text], Field(max_length=10_000)]


class Caller(BaseModel):
    """Whose key it is, and what the server allows."""

    user: str
    role: Role
    version: str
    max_upload_bytes: int


class KeyRequest(Strict):
    user: Name
    role: Role = "member"


class Key(BaseModel):
    """`key` is there only when it is new: the server keeps nothing but its hash."""

    id: str
    user: str
    role: Role
    created: str
    revoked: str | None = None
    key: str | None = None


class Digests(Strict):
    digests: list[Digest] = Field(max_length=MAX_FILES)


class Push(Strict):
    name: Name
    bundle: Bundle


class PublishedEnvironment(BaseModel):
    """One version, which never changes. Its `id` goes into a config."""

    id: str
    owner: str
    name: str
    version: str
    pushed: str
    files: int
    bytes: int


class Pulled(BaseModel):
    environment: PublishedEnvironment
    bundle: Bundle


class _Order(Strict):
    secrets: dict[Variable, Value] = Field(default={}, max_length=256, repr=False)


class TrainOrder(_Order):
    kind: Literal["train"] = "train"
    name: Text
    project: Bundle  # whose entry is the config
    dry_run: bool = False
    launch: bool = False
    skip_check: bool = False


class ResumeOrder(_Order):
    kind: Literal["resume"] = "resume"
    run: Text
    launch: bool = False


class SweepOrder(_Order):
    kind: Literal["sweep"] = "sweep"
    project: Bundle  # whose entry is the sweep file
    only: Texts | None = None
    concurrency: int | None = None
    launch: bool = False
    skip_check: bool = False


class EvalOrder(_Order):
    """Of a run, or in an environment, or else of the project's config."""

    kind: Literal["eval"] = "eval"
    run: Text | None = None
    environment: Text | None = None
    project: Bundle  # whose entry is a config, which may be empty
    params: dict[Text, Any] = {}
    overrides: dict[Text, Any] = {}
    split: Text = "dev"
    samples: int = 1
    threshold: float | None = None
    tasks: Texts = []
    also: Texts = []
    model: Text | None = None
    url: Text | None = None
    api_key_env: Text | None = None
    concurrency: int | None = None
    shard: tuple[int, int] | None = None
    merge: bool = False
    fresh: bool = False


class ExportOrder(_Order):
    kind: Literal["export"] = "export"
    run: Text
    format: Format = "peft"
    dtype: Dtype | None = None


Order = Annotated[
    TrainOrder | ResumeOrder | SweepOrder | EvalOrder | ExportOrder, Field(discriminator="kind")
]


class Failure(BaseModel):
    """A BurnishError, in parts."""

    cause: str
    mend: str = ""
    where: str = ""
    key: str = ""
    detail: str = ""
    exit_status: int = 1

    @classmethod
    def of(cls, error: BurnishError) -> "Failure":
        return cls(**{name: getattr(error, name) for name in cls.model_fields})

    def error(self) -> BurnishError:
        kind = InputError if self.exit_status == InputError.exit_status else RunError
        return kind(self.cause, **self.model_dump(exclude={"cause", "exit_status"}))


class Job(BaseModel):
    """One order in the server's queue."""

    id: str
    kind: str
    name: str
    owner: str
    state: State
    created: str
    waiting: str | None = None  # why it is queued


class JobNews(Job):
    """`is_new` and `folder` are only in the answer to an order."""

    is_new: bool = False  # if not, an equal order was going already
    folder: str | None = None  # where the server puts its project
    is_accepted: bool = False  # it has passed its checks, as far as they can go yet
    lines: list[str] = []
    after: int = 0  # where the next lines start
    result: dict[str, Any] | None = None
    error: Failure | None = None


class LogPage(BaseModel):
    lines: list[str]
    after: int
    is_going: bool
    waiting: str | None = None
    error: str | None = None  # of a run that never got a log


class RunSettings(BaseModel):
    owner: str | None
    system: str | None
    secrets: list[str]  # the variables that its jobs may need


class CancelRequest(Strict):
    force: bool = False


ReportFormat = Literal["html", "md", "csv"]


class CompareRequest(Strict):
    references: list[Text | Texts] = Field(max_length=1000)
    vary: Texts = []
    baseline: Text | None = None
    report: ReportFormat | None = None


class Compared(BaseModel):
    comparison: dict[str, Any]
    report: str | None


class DeployRequest(Strict):
    run: Text
    name: Name | None = None


class Deployment(BaseModel):
    """A copy of an adapter, which is the `model` of that `name` at `url`."""

    name: str
    run: str
    base: str
    owner: str
    created: str
    state: Literal["ready", "loading", "failed"]
    error: str | None = None
    url: str | None = None
