"""Checks that a server samples from the very model that the learner trains."""

import asyncio
import re
from dataclasses import replace
from statistics import fmean

import torch

from burnish.errors import RunError, shorten
from burnish.learner.learner import Learner
from burnish.model.lora import Adapter
from burnish.sampler.protocol import Request, Sampler
from burnish.sampler.remote.replica import Replica
from burnish.training.plan import Plan
from burnish.types import Example, Rollout, Sample, Sampling, Turn

# Of the mean difference in a token's logprob. bfloat16 alone makes about 0.02.
TOLERANCE, QUANTISED_TOLERANCE = 0.05, 0.3
_QUANTISED = re.compile(r"awq|gptq|gguf|bnb|fp[48]|int[48]|w[48]a\d|[48]-?bit", re.IGNORECASE)
_REPLIES, _TOKENS = 8, 16
_NOISES = [1e-3 * 2**power for power in range(12)]
_TEXT = "Every quiet harbour keeps seventeen lanterns burning until the last boat is home."


class Probe:
    def __init__(self, plan: Plan, learner: Learner) -> None:
        self._plan, self._learner = plan, learner
        problem = min(plan.train.problems, key=lambda one: one.prompt_tokens)
        self._task, opening = problem.task, problem.opening
        self._prompt = plan.template.prompt(opening.messages, opening.tools).ids
        self._room = min(_TOKENS, plan.context - len(self._prompt))

    async def check(self, replica: Replica, sampler: Sampler) -> str:
        """Returns a line for the log."""
        self._check_context(replica)
        tolerance = self._tolerance(replica)
        adapter = self._shaken(4 * tolerance)
        sampling = replace(self._plan.train_sampling, max_tokens=self._room, stop_sequences=())
        requests = [Request(self._prompt, sampling, seed, adapter) for seed in range(_REPLIES)]
        samples = await asyncio.gather(*map(sampler.sample, requests), return_exceptions=True)
        drawn = [_unless_raised(sample) for sample in samples]
        mismatch, model = self._mismatch(drawn, sampling, adapter), shorten(replica.base["id"])
        if mismatch <= tolerance:
            return f"sampler  {replica.url} serves {model}, with a mismatch of {mismatch:.0e}"
        if self._mismatch(drawn, sampling, None) <= tolerance:
            mend = "It ignores the adapter. Check that it can apply LoRA to these layers."
        elif self._mismatch(drawn, Sampling(), adapter) <= tolerance:
            mend = "They are raw ones. Start vLLM with --logprobs-mode processed_logprobs."
        else:
            mend = (
                f"It serves {model}, and must serve {self._plan.config.model}, at the same "
                "revision. If it does so in a coarser number format, raise sampler.max_mismatch."
            )
        raise RunError(
            f"The logprobs of the sampler at {replica.url} differ from the learner's by "
            f"{mismatch:.2g} a token, and the tolerance is {tolerance:g}.",
            key="sampler",
            mend=mend,
        )

    def _check_context(self, replica: Replica) -> None:
        limit = replica.base.get("max_model_len")
        if isinstance(limit, int) and limit < self._plan.context:
            raise RunError(
                f"The sampler at {replica.url} has a context of {limit:,} tokens, and the run's "
                f"is {self._plan.context:,}.",
                key="sampler.url",
                mend=f"Raise the server's, or set train.max_context_tokens = {limit}.",
            )

    def _tolerance(self, replica: Replica) -> float:
        config, base = self._plan.config, replica.base
        assert config.sampler
        if "quantization" in base:
            differs = base["quantization"] != config.compute.quantization
        else:  # vLLM does not say
            differs = config.compute.quantization or _QUANTISED.search(f"{base.get('root')}")
        return config.sampler.max_mismatch or (QUANTISED_TOLERANCE if differs else TOLERANCE)

    def _shaken(self, shift: float) -> Adapter:
        """The adapter with noise enough to show if it is ignored. A fresh one changes nothing."""
        start, text = self._learner.adapter, self._plan.template.encode_rest(_TEXT)[: self._room]
        (logprobs,) = self._logprobs([Sample(text)], Sampling(), None)
        generator = torch.Generator().manual_seed(0)
        noise = {
            name: torch.randn(weight.shape, generator=generator).to(weight.device)
            for name, weight in start.weights.items()
        }
        for scale in _NOISES:
            weights = {name: start.weights[name] + scale * noise[name] for name in noise}
            shaken = replace(start, weights=weights)
            if self._mismatch([Sample(text, tuple(logprobs))], Sampling(), shaken) > shift:
                break
        return shaken

    def _mismatch(self, drawn: list[Sample], sampling: Sampling, adapter: Adapter | None) -> float:
        ours = (value for row in self._logprobs(drawn, sampling, adapter) for value in row)
        theirs = (value for sample in drawn for value in sample.logprobs)
        return fmean(abs(one - other) for one, other in zip(ours, theirs, strict=True))

    def _logprobs(
        self, drawn: list[Sample], sampling: Sampling, adapter: Adapter | None
    ) -> list[list[float]]:
        turns = [Turn(self._prompt, sample, sampling=sampling) for sample in drawn]
        examples = [Example(Rollout(self._task, (turn,))) for turn in turns]
        return self._learner.logprobs(examples, adapter)


def _unless_raised(outcome: Sample | BaseException) -> Sample:
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome
