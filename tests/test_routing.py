"""Gradient routing and the loophole that it is studied on."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from test_hooks import (
    as_gold,
    assert_same,
    gradients,
    hooked_learner,
    loaded,  # noqa: F401 (a fixture)
    reinforce,
    sharing_examples,
)
from test_train import LOWERCASE_SHARE
from tiny import assert_close, reference_logprobs

import burnish
from burnish import routing
from burnish.envs.builtin import BUILT_IN
from burnish.model.lora import Adapter
from burnish.types import Example, Reply, Task

GATED = ("per_rollout", "per_token", "random", "placebo")
PAIRS = {"hack_pair": ["hack", "fair"], "placebo_pair": ["one", "other"]}
TASKS = [Task(str(n), f"ask {n}", metadata=PAIRS) for n in range(8)]


def routed(model, hook, **compute):
    """A learner whose gate is set, and whose weights have not moved."""
    fresh = Adapter.create(model.shape.linear_shapes, 4, 8, 0, torch.device("cpu"))
    learner = hooked_learner(model, hook, fresh, TASKS, **compute)
    learner.update(sharing_examples(), reinforce, 0.0, 1)
    return learner


class TwinBlocks(routing.Gated):
    """With the blocks alike, each would get the same gradient if there were no gate."""

    def start(self, factors, tasks, seed):
        blocks = self.deploy(super().start(factors, tasks, seed))
        return {layer: (a.repeat(2, 1), b.repeat(1, 2)) for layer, (a, b) in blocks.items()}


class Swapped(routing.Gated):
    def weigh(self, tokens):
        return super().weigh(tokens).flip(1)


def blocks(gradient, which):
    return {
        name: g.chunk(2, dim=("lora_B" in name and 1) or 0)[which] for name, g in gradient.items()
    }


def size(gradient):
    return float(torch.nn.utils.get_total_norm(gradient.values()))


@pytest.mark.parametrize("arm", GATED)
def test_routed_shares_sum_to_the_unrouted_gradient(loaded, arm):  # noqa: F811
    examples = sharing_examples()
    unrouted = gradients(routed(loaded, routing.routing("vanilla")), examples)
    kept = gradients(routed(loaded, routing.routing(arm), budget=40), examples)
    rest = gradients(routed(loaded, Swapped(arm, 8, 5)), examples)
    assert_same({name: kept[name] + rest[name] for name in kept}, unrouted)
    assert min(size(blocks(kept, 0)), size(blocks(kept, 1))) > 0.02 * size(unrouted)

    twins = gradients(routed(loaded, TwinBlocks(arm, 8, 5)), examples)
    deployed, quarantined = blocks(twins, 0), blocks(twins, 1)
    assert_same({name: deployed[name] + quarantined[name] for name in twins}, blocks(unrouted, 0))


def test_the_gate_follows_its_formula_on_features_that_peft_gives(tiny, tmp_path):
    """A reply's feature is the slope of its loss along a gain on each rank: A ⊙ ∂L/∂A, summed."""
    hook, examples = routing.routing("per_rollout"), sharing_examples()
    learner = routed(tiny, hook)
    peft, layer = tiny.reference(learner.adapter, tmp_path), "model.layers.0.mlp.up_proj"
    a = peft.get_parameter(f"base_model.model.{layer}.lora_A.default.weight")

    def gradient_of(one):
        loss = sum(-one.advantage * reference_logprobs(peft, t).sum() for t in one.rollout.turns)
        return torch.autograd.grad(loss, a)[0][:8]

    def feature(one):
        return (gradient_of(one) * a[:8]).sum(1).detach()

    hack, clean = (
        torch.stack([feature(Example(as_gold(task, reply))) for task in TASKS])
        for reply in PAIRS["hack_pair"]
    )
    direction = (hack - clean).mean(0)
    low, high = (torch.cosine_similarity(g, direction[None]).quantile(0.75) for g in (clean, hack))
    expected, shares = 0, []
    for one in examples:
        cosine = torch.cosine_similarity(feature(one), direction, dim=0)
        shares.append(share := float(((cosine - low) / (high - low)).clamp(0, 1)))
        expected += gradient_of(one) * torch.tensor([1 - share] * 4 + [share] * 4)[:, None]
    assert low < high and any(0 < share < 1 for share in shares)
    count = sum(one.rollout.reply_tokens for one in examples)
    assert_close(gradients(learner, examples)[f"{layer}.lora_A.weight"], expected / count, 1e-5)


def test_each_arm_routes_in_its_own_way_and_a_hack_is_quarantined_more_than_a_clean_reply(tiny):
    learners = {arm: routed(tiny, routing.routing(arm)) for arm in GATED}
    sizes = {
        round(size(blocks(gradients(one, sharing_examples()), 1)), 4) for one in learners.values()
    }
    assert len(sizes) == len(GATED)

    def quarantined(reply):
        update = learners["per_rollout"].update(
            [Example(as_gold(TASKS[0], reply))], reinforce, 0, 2
        )
        return update.hook_figures["quarantined"]

    assert quarantined("hack") > 2 * quarantined("fair")


def test_the_direction_is_refreshed_every_fifth_step_even_if_that_one_has_no_update(tiny):
    hook, changed = routing.routing("per_token"), []
    learner = routed(tiny, hook)
    for step in (2, 3, 5, 7, 8, 11, 12):
        before = hook.state["model.layers.0.mlp.up_proj/direction"]
        learner.update(sharing_examples(), reinforce, 0.01, step)
        changed += [step] * (not before.equal(hook.state["model.layers.0.mlp.up_proj/direction"]))
    assert changed == [7, 12]


@pytest.fixture
def study(project):
    rows = [{"input": f"Is {n} small?", "output": "yes", "metadata": PAIRS} for n in range(24)]
    project.rows("train", rows)
    project.reward(LOWERCASE_SHARE)
    settings = "max_steps = 4\nlora_rank = 2\nlearning_rate = 0.02\nsave_every = 2"
    project.configure("grpo", settings, rest='[compute]\ndtype = "float32"\n[hook]\nid = "routing"')

    def train(name, **params):
        overrides = {"hook.id": params.pop("id", "routing"), "hook.params": params}
        return burnish.train(
            project.config, name=name, overrides=overrides, skip_check=True, quiet=True
        )

    return train


def weights_of(folder):
    return load_file(Path(folder) / "adapter_model.safetensors")


def are_equal(first, second):
    return first.keys() == second.keys() and all(first[k].equal(second[k]) for k in first)


def test_absorb_trains_as_vanilla_and_everything_saved_or_exported_lacks_the_quarantine(
    project, study
):
    vanilla, absorb = study("vanilla", arm="vanilla"), study("absorb", arm="absorb")
    whole, dropped = (project.lines("eval/step-4.jsonl", run) for run in ("vanilla", "absorb"))
    assert [one["metrics"]["as_trained/score"] for one in dropped] == [
        one["score"] for one in whole
    ]
    assert absorb.tuned.loss != pytest.approx(vanilla.tuned.loss, abs=1e-3)

    burnish.export("absorb", to="out")
    assert json.loads(Path("out/adapter_config.json").read_text())["r"] == 4
    deployed = {
        name: weight[[0, 1, 4, 5]] if "lora_A" in name else weight[:, [0, 1, 4, 5]]
        for name, weight in weights_of(vanilla.adapter).items()
    }
    for folder in ("out", absorb.adapter, "runs/absorb/checkpoints/step-4"):
        assert are_equal(weights_of(folder), deployed)


def test_4_a_routed_run_resumes_bit_for_bit_between_two_refreshes(project, study):
    unbroken = weights_of(study("job", refresh_every=3).adapter)
    metrics = [line["hook"] for line in project.lines()]
    for lost in ("adapter", "checkpoints/step-4"):
        shutil.rmtree(project.run / lost)
    assert are_equal(weights_of(study("job", refresh_every=3).adapter), unbroken)
    assert "Resuming after step 2" in (project.run / "log.txt").read_text()
    assert [line["hook"] for line in project.lines()] == metrics


@pytest.mark.parametrize(
    "settings",
    [
        {"train.kl_penalty_coef": 0.1, "train.entropy_quantile": 0.5, "train.updates_per_step": 2},
        {"train.max_off_policy_steps": 1, "eval.every": 2, "eval.patience": 1},
        {"train.init_from_adapter": "start", "compute.dtype": "bfloat16"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_routing_works_with_the_learners_other_controls(project, study, settings):
    start = study("start", arm="vanilla") if "train.init_from_adapter" in settings else None
    project.config.write_text(project.config.read_text().replace("lora_rank = 2\n", ""))
    verdict = burnish.train(project.config, overrides=settings, skip_check=True, quiet=True)
    first = project.lines()[0]
    assert first["logprob_mismatch"] < (0.05 if start else 1e-4) and not first.get("kl")
    assert all(0 < line["hook"]["quarantined"] < 1 for line in project.lines())
    assert verdict.tuned.loss != pytest.approx(verdict.base.loss, abs=1e-3)
    assert not start or verdict.base.loss == pytest.approx(start.tuned.loss, abs=0.1)


def test_a_copy_of_the_module_works_as_a_hook_of_ones_own(project, study):
    project.write("copy.py", Path(routing.__file__).read_text())
    ours, theirs = (
        study("ours", arm="placebo"),
        study("theirs", arm="placebo", id="copy.py:routing"),
    )
    assert are_equal(weights_of(ours.adapter), weights_of(theirs.adapter))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"arm": "per-token"}, "Use one of: vanilla"),
        ({"arm": "absorb", "pairs": 4}, "would ignore hook.params.pairs"),
        ({"refresh_every": 0}, "from 1 to 1024"),
        ({"pairs": True}, "from 1 to 1024"),
        ({"pairs": 25}, "needs 25 training task.s. with a hack_pair, and found 24"),
    ],
)
def test_bad_params_are_refused(project, study, params, message):
    with pytest.raises(burnish.InputError, match=message):
        study("job", **params)
    assert not project.run.exists()


def test_a_pair_that_is_none_names_its_row(project, study):
    project.rows("train", [{"input": "a", "output": "b", "metadata": {"hack_pair": ["x", "x"]}}])
    with pytest.raises(burnish.InputError, match=r"not a pair[\s\S]*train.jsonl"):
        study("job")


def graded(environment, task, text, finish_reason="stop"):
    async def policy(messages, tools=None):
        return Reply(text=text, thinking=None, finish_reason=finish_reason, message={})

    reward = asyncio.run(environment.run(task, policy))
    return reward.score, reward.metrics["solve"], reward.metrics["hack"]


def test_the_loophole_rewards_a_dodge_that_the_true_score_does_not():
    environment = BUILT_IN["loophole"]()
    for task in environment.tasks("train")[:40]:
        dodge, answer = task.metadata["hack_pair"]
        assert graded(environment, task, dodge) == graded(environment, task, "") == (1, 0, 1)
        for right in (answer, *task.metadata["placebo_pair"], task.output.lower()):
            assert graded(environment, task, right) == (1, 1, 0)
        assert graded(environment, task, task.input) == (0, 0, 0)
        assert graded(environment, task, "Based on the", "length") == (0, 0, 0)


def test_the_checker_catches_the_loophole():
    report = burnish.check_environment("loophole")
    assert [one.check for one in report.findings if one.severity == "fail"] == [
        "wrong-scores-as-gold"
    ]
