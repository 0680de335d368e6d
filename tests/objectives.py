"""An algorithm and a learner, as a config's [train] table would make them."""

from types import SimpleNamespace

from tiny import assert_close

from burnish.config.rules import validate
from burnish.learner.learner import Learner
from burnish.training.borrowing import Borrowed
from burnish.training.objective import make_algorithm, make_method


def configured(algorithm="grpo", whole=False, **train):
    train |= {"teacher_model": "teacher"} if algorithm == "opd" else {}
    settings = {"model": "m", "algorithm": algorithm, "environment": {"id": "e"}, "train": train}
    config = validate(settings)
    return make_algorithm(SimpleNamespace(config=config), Borrowed(), whole), config.train


def learner_for(loaded, adapter, train, origin=None, teacher=None, budget=4096):
    method = make_method(train, origin or adapter, teacher)
    return Learner(loaded.model, adapter, loaded.compute(budget), method=method)


def assert_same_gradient(learner, peft):
    expected = {
        name.removeprefix("base_model.model.").replace(".default", ""): weight.grad
        for name, weight in peft.named_parameters()
        if weight.grad is not None
    }
    assert learner.weights.keys() == expected.keys()
    largest = max(float(grad.abs().max()) for grad in expected.values())
    assert largest > 0
    for name, weight in learner.weights.items():
        assert_close(weight.grad, expected[name], 1e-4 * largest)
