"""The general path: transformers runs the model, and plain transformers + PEFT is the reference."""

from test_train import train


def test_a_model_that_the_tuned_decoder_lacks_is_trained_and_the_reason_is_given(
    project, model_folder
):
    project.model = model_folder("gpt2")
    project.configure(train="max_steps = 8\nlearning_rate = 0.02")
    verdict = train(project)
    assert verdict.tuned.loss < verdict.base.loss / 2
    reason = "general backend (the tuned decoder does not implement gpt2)"
    assert reason in (project.run / "log.txt").read_text()
