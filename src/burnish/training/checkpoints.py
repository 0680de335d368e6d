"""A checkpoint is a PEFT adapter and the optimiser's state. All else follows from its step."""

from dataclasses import replace

from safetensors import SafetensorError

from burnish.errors import InputError
from burnish.learner.learner import Learner
from burnish.model.backend import Backend
from burnish.model.lora import Adapter
from burnish.runs.folder import staged
from burnish.training.plan import Plan
from burnish.training.progress import Progress
from burnish.training.schedule import derive_seed


def save_checkpoint(plan: Plan, learner: Learner, step: int) -> None:
    destination = plan.job.run.checkpoint(step)
    if not destination.exists():
        with staged(destination) as folder:
            learner.adapter.save(folder, plan.source)
            learner.save_optimiser(folder)
            (folder / "version.txt").write_text(f"{learner.adapter.version}\n")


def restore(plan: Plan, model: Backend, progress: Progress) -> tuple[Learner, int]:
    """The learner at the newest whole checkpoint, with its step; or a new one, at step 0."""
    run, shapes, train = plan.job.run, plan.shape.linear_shapes, plan.config.train
    for step in reversed(run.checkpoint_steps()):
        folder = run.checkpoint(step)
        try:
            version = int((folder / "version.txt").read_text())
            adapter = replace(Adapter.load(folder, shapes, model.device), version=version)
            learner = Learner(model, adapter, plan.compute)
            learner.load_optimiser(folder)
        except (InputError, OSError, SafetensorError, KeyError, ValueError):
            moved = run.set_aside(folder)
            progress.note(f"warning: the checkpoint of step {step} is damaged. Moved to {moved}.")
        else:
            return learner, step
    seed = derive_seed(plan.config.seed, "adapter")
    adapter = Adapter.create(shapes, train.lora_rank, train.alpha, seed, model.device)
    return Learner(model, adapter, plan.compute), 0
