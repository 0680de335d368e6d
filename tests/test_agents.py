"""Agents that know only the `openai` client, played through an episode's endpoint."""

import asyncio
import json
import os
import shutil
import ssl
import subprocess
import sys
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import openai
import pytest
from test_tools import TOOLS, USER, Saying, published, tagged
from test_train import train
from test_workers import is_gone, play, write
from tiny import save_model

from burnish import InputError, Reward, Task, open_endpoint
from burnish.envs.agents.settings import warn_once
from burnish.envs.episode import Fault
from burnish.envs.host import LocalHost
from burnish.envs.scripted import Script
from burnish.errors import Unscored
from burnish.learner.learner import Learner
from burnish.messages import make_reply
from burnish.sampler.engine import LocalSampler
from burnish.templates.chat import ChatTemplate
from burnish.training import rollouts
from burnish.types import Sampling

EXAMPLE = Path(__file__).parents[1] / "examples/agent"
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading them is most of a client's cost


@pytest.fixture(autouse=True)
def no_warnings_yet():
    warn_once.cache_clear()


def client_of(endpoint, **settings):
    transport = httpx2.AsyncClient(verify=NO_CERTIFICATES, trust_env=False)
    settings = {"base_url": endpoint.base_url, "api_key": endpoint.api_key} | settings
    return openai.AsyncOpenAI(http_client=transport, **settings)


@asynccontextmanager
async def chatting(policy, **settings):
    async with open_endpoint(policy) as endpoint, client_of(endpoint, **settings) as client:

        async def ask(messages=USER, **request):
            request = {"model": endpoint.model, "messages": messages} | request
            return await client.chat.completions.create(**request)

        ask.client, ask.endpoint = client, endpoint
        yield ask


class Counting:
    """A policy that numbers its replies, and can be held back."""

    def __init__(self, text="reply {}"):
        self.text, self.asked, self.released = text, [], asyncio.Event()
        self.released.set()

    async def __call__(self, messages, tools=None):
        self.asked.append((messages, tools))
        number = len(self.asked)
        await self.released.wait()
        return make_reply(self.text.format(number))


def text_of(completion):
    return completion.choices[0].message.content


def rollout_of(agent, template_name, *texts, **limits):
    class Wrapped:
        async def run(self, task, policy):
            async with chatting(policy) as ask:
                await agent(ask)
            return 1.0

    tokenizer = published(template_name)
    sampler, template = Saying(tokenizer, *texts), ChatTemplate(tokenizer)
    player = rollouts.Player(sampler, template, 100_000, Sampling(), **limits)
    playing = rollouts.play(LocalHost(Wrapped()), player, [Task("1", "Hi")], 1, 0)
    ((rollout,),) = asyncio.run(playing)
    assert rollout.error is None
    return rollout


def continues(earlier, later):
    said = earlier.ids[:-1] if earlier.sample.finish_reason == "stop" else earlier.ids
    return later.prompt[: len(said)] == said


ECHOES = {
    "as it came": lambda message: message,
    "with its null fields": lambda message: message.model_dump(),
    "without its reasoning": lambda message: message.model_dump(
        include={"role", "content", "tool_calls"}
    ),
    "trimmed": lambda message: message.model_dump() | {"content": (message.content or "").strip()},
}


@pytest.mark.parametrize("echo", ECHOES)
@pytest.mark.parametrize("template", ["qwen3", "smollm2"])
def test_a_history_that_is_sent_back_reuses_the_sampled_ids(template, echo):
    usages = []

    async def agent(ask):
        messages = list(USER)
        for _ in range(3):
            completion = await ask(messages, tools=TOOLS)
            usages.append(completion.usage)
            messages.append(ECHOES[echo](reply := completion.choices[0].message))
            for call in reply.tool_calls or ():
                assert json.loads(call.function.arguments)["city"] == "Oslo"
                assert completion.choices[0].finish_reason == "tool_calls"
                messages.append({"role": "tool", "tool_call_id": call.id, "content": "20"})
        assert (reply.content, reply.reasoning_content) == ("Mild.", "done")

    call = tagged("weather", days=2, city="Oslo")
    texts = [
        f"<think>why</think>{call}",
        f"<think> so </think>Again. {call}",
        "<think>done</think>Mild.",
    ]
    first, second, third = turns = rollout_of(agent, template, *texts).turns
    assert continues(first, second) and continues(second, third)
    counts = [(one.prompt_tokens, one.completion_tokens) for one in usages]
    assert counts == [(len(turn.prompt), len(turn.sample.tokens)) for turn in turns]
    assert usages[0].completion_tokens_details.reasoning_tokens == len("why")


@pytest.mark.parametrize("edit", [{"content": "no"}, {"reasoning_content": "else"}])
def test_a_history_that_the_agent_rewrote_is_shown_as_rewritten(edit):
    async def agent(ask):
        reply = (await ask()).choices[0].message
        await ask([*USER, reply.model_dump() | edit, *USER])

    first, second = rollout_of(agent, "smollm2", "<think>why</think>yes", "ok").turns
    assert not continues(first, second)
    assert next(iter(edit.values())) in second.question.messages[1]["content"]


def test_a_stream_has_the_text_the_calls_and_the_usage():
    seen = []

    async def agent(ask):
        request = {"model": "policy", "messages": USER, "tools": TOOLS}
        options = {"include_usage": True}
        chunks = [one async for one in await ask(**request, stream=True, stream_options=options)]
        seen.extend(chunks)

    (turn,) = rollout_of(agent, "smollm2", "Wait. " + tagged("weather", city="Oslo")).turns
    *parts, last = seen
    deltas = [part.choices[0].delta for part in parts]
    assert "".join(delta.content or "" for delta in deltas) == "Wait."
    assert [call.function.name for one in deltas for call in one.tool_calls or ()] == ["weather"]
    assert parts[-1].choices[0].finish_reason == "tool_calls"
    assert (last.usage.prompt_tokens, last.usage.total_tokens) == (len(turn.prompt), len(turn.ids))


def test_past_a_cap_the_agent_gets_an_empty_reply_that_is_cut_off():
    async def agent(ask):
        await ask()
        (choice,) = (await ask()).choices
        assert (choice.message.content, choice.finish_reason) == ("", "length")

    assert "max_turns" in rollout_of(agent, "smollm2", "yes", max_turns=1).cap


def test_equal_requests_and_each_of_n_choices_are_turns_of_their_own():
    async def main():
        async with chatting(Counting()) as ask:
            together = await asyncio.gather(*(ask() for _ in range(8)))
            several = (await ask(n=3)).choices
            return [*map(text_of, together), *(choice.message.content for choice in several)]

    assert sorted(asyncio.run(main())) == sorted(f"reply {n}" for n in range(1, 12))


def test_a_key_reaches_only_its_own_episode_and_dies_with_it():
    async def main():
        async with chatting(Counting("one")) as one, chatting(Counting("two")) as two:
            assert one.endpoint.base_url == two.endpoint.base_url
            assert one.endpoint.base_url.startswith("http://127.0.0.1:")
            assert one.endpoint.api_key not in repr(one.endpoint)
            assert [text_of(await one()), text_of(await two())] == ["one", "two"]
            assert [model.id async for model in one.client.models.list()] == [one.endpoint.model]
        async with client_of(one.endpoint) as late:
            with pytest.raises(openai.AuthenticationError):
                await late.chat.completions.create(model="policy", messages=USER)

    asyncio.run(main())


async def give_up_on(ask, policy):
    policy.released.clear()
    asking, before = asyncio.create_task(ask()), len(policy.asked)
    while len(policy.asked) == before:
        await asyncio.sleep(0.01)
    asking.cancel()
    await asyncio.wait([asking])


def test_a_retry_gets_the_reply_that_it_missed():
    policy, retries = Counting(), {"x-stainless-retry-count": "1"}

    async def main():
        async with chatting(policy, max_retries=50) as ask:

            async def release_on_a_retry(request):
                if request.headers["x-stainless-retry-count"] != "0" and policy.asked:
                    policy.released.set()

            policy.released.clear()
            ask.client._client.event_hooks["request"].append(release_on_a_retry)
            assert text_of(await ask(timeout=0.3)) == "reply 1"
            # It may also have given up just as the reply was written.
            assert text_of(await ask(extra_headers=retries)) == "reply 1"
            assert text_of(await ask()) == "reply 2"

    asyncio.run(main())
    assert len(policy.asked) == 2


def test_a_client_that_does_not_mark_its_retries_gets_it_too():
    policy = Counting()

    async def main():
        async with chatting(policy) as ask:
            await give_up_on(ask, policy)
            for _ in range(3):  # by now the listener has seen the first connection close
                await ask.client.models.list()
            policy.released.set()
            return text_of(await ask())

    assert (asyncio.run(main()), len(policy.asked)) == ("reply 1", 1)


def test_a_reply_that_the_agent_never_saw_leaves_the_episode_unscored():
    async def main(policy):
        async with chatting(policy) as ask:
            await give_up_on(ask, policy)

    with pytest.raises(Unscored, match="did not wait for a reply"):
        asyncio.run(main(Counting()))


def test_each_setting_that_the_run_overrules_is_named_once(capsys):
    request = {
        "model": "gpt-4o",
        "temperature": 0,
        "max_tokens": 9,
        "seed": 1,
        "response_format": {"type": "json_object"},
        "tools": TOOLS,
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }

    async def main():
        async with chatting(Counting()) as ask:
            await ask(stop=["never said"])
            assert not capsys.readouterr().err
            await ask(**request)
            await ask(**request)

    asyncio.run(main())
    warnings = capsys.readouterr().err
    for word in ("gpt-4o", *request.keys() - {"model", "tools"}):
        assert sum(word in line for line in warnings.splitlines()) == 1


def test_a_reply_is_cut_at_the_agents_stop(capsys):
    async def main():
        async with chatting(Counting("Act: go\nObservation: made up END")) as ask:
            return text_of(await ask(stop=["END", "Observation:"]))

    assert asyncio.run(main()) == "Act: go\n"
    assert "train.stop_sequences" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("request_", "status", "cause"),
    [
        ({"logprobs": True}, 400, "logprobs is not supported"),
        ({"frequency_penalty": 1}, 400, "frequency_penalty is not supported"),
        ({"messages": [{"role": "robot", "content": "Hi"}]}, 400, "role"),
        ({"extra_body": {"temprature": 1}}, 400, "temperature"),
        ({"messages": [{"role": "user", "content": "x" * 2**25}]}, 413, "larger than"),
    ],
)
def test_a_refusal_that_the_agent_swallows_still_leaves_no_score(request_, status, cause):
    async def main():
        async with chatting(Counting()) as ask:
            with pytest.raises(openai.APIStatusError, match=cause) as caught:
                await ask(**request_)
            assert caught.value.status_code == status

    with pytest.raises(Unscored, match=cause):
        asyncio.run(main())


def test_an_agent_may_recover_from_a_refusal(capsys):
    async def main():
        async with chatting(Counting()) as ask:
            with pytest.raises(openai.NotFoundError, match="only chat completions"):
                await ask.client.responses.create(model="policy", input="Hi")
            return text_of(await ask())

    assert asyncio.run(main()) == "reply 1"
    assert "/v1/responses" in capsys.readouterr().err


def test_what_the_policy_raises_ends_the_episode_and_is_not_retried():
    asked = []

    async def broken(messages, tools=None):
        asked.append(messages)
        raise ZeroDivisionError

    async def main():
        async with chatting(broken) as ask:
            with pytest.raises(openai.InternalServerError):
                await ask()

    with pytest.raises(ZeroDivisionError):
        asyncio.run(main())
    assert len(asked) == 1


POST = """
import json, os, urllib.request
body = json.dumps({"model": "policy", "messages": [{"role": "user", "content": "Hi"}]}).encode()
key = os.environ["OPENAI_API_KEY"]
headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
urllib.request.urlopen(urllib.request.Request(url, body, headers))
"""


def ask_plainly(endpoint):
    with openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        client.chat.completions.create(model="policy", messages=USER)


def ask_in_a_process(endpoint):
    subprocess.run([sys.executable, "-S", "-c", POST], env=endpoint.env, capture_output=True)


@pytest.mark.parametrize("agent", [ask_plainly, ask_in_a_process])
def test_an_agent_that_blocks_the_loop_is_told_so_and_does_not_hang(agent):
    policy = Counting()

    async def main():
        async with open_endpoint(policy) as endpoint:
            agent(endpoint)

    with pytest.raises(Unscored, match="blocks its event loop"):
        asyncio.run(main())
    assert not policy.asked


def test_a_neighbour_that_blocks_the_loop_only_delays_a_reply():
    async def main():
        async with open_endpoint(policy := Counting()) as endpoint:

            async def neighbour():
                subprocess.run(["sleep", "1"])

            await asyncio.gather(asyncio.to_thread(ask_plainly, endpoint), neighbour())
        return policy.asked

    assert len(asyncio.run(main())) == 1


def test_the_example_agent_runs_as_a_process_and_its_tool_is_called(monkeypatch):
    class InAProcess:
        async def run(self, task, policy):
            async with open_endpoint(policy, host="localhost", bind="127.0.0.1") as endpoint:
                assert endpoint.base_url.startswith("http://localhost:")
                assert "localhost" in endpoint.env["no_proxy"].split(",")
                command = sys.executable, "-B", EXAMPLE / "agent.py", task.input
                agent = await asyncio.create_subprocess_exec(
                    *command, env=endpoint.env, stdout=subprocess.PIPE
                )
                return float((await agent.communicate())[0])

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    replies = [{"role": "assistant", "content": text} for text in (tagged("add", a=2, b=3), "5")]
    script = Script(replies, 5)
    assert asyncio.run(LocalHost(InAProcess()).play(Task("1", "2 + 3?"), script)) == Reward(5)
    assert script.questions[1].messages[-1]["content"] == "5"


def test_a_cancelled_episode_takes_its_processes_and_no_others():
    policy, started = Counting(), []

    async def episode():
        async with open_endpoint(policy) as endpoint:
            script = 'env -i sleep 600 & echo $!; "$0" -S -c "$1"; wait'
            agent = await asyncio.create_subprocess_exec(
                "sh", "-c", script, sys.executable, POST, env=endpoint.env, stdout=subprocess.PIPE
            )
            started.extend([agent, int(await agent.stdout.readline())])
            await agent.wait()

    async def main():
        policy.released.clear()
        playing = asyncio.create_task(episode())
        while not (policy.asked and started):
            await asyncio.sleep(0.01)
        playing.cancel()
        await asyncio.wait([playing])
        await started[0].communicate()

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        asyncio.run(main())
        assert started[0].returncode < 0 and is_gone(started[1])
        assert bystander.poll() is None


def test_a_key_in_the_variables_that_episodes_share_is_warned_of(monkeypatch, capsys):
    async def main():
        async with open_endpoint(Counting()) as endpoint:
            assert endpoint.env["PATH"] == os.environ["PATH"]
            monkeypatch.setenv("OPENAI_API_KEY", endpoint.api_key)

    asyncio.run(main())
    assert "os.environ" in capsys.readouterr().err


@pytest.mark.parametrize("host", ["0.0.0.0", "", "localhost:8000", "http://localhost", None])
def test_a_host_that_no_agent_could_use_is_refused(host):
    async def main():
        async with open_endpoint(Counting(), host=host):
            pass

    with pytest.raises(InputError, match="cannot reach"):
        asyncio.run(main())


IN_A_WORKER = """
assert task.id != "0" or "uvicorn" not in sys.modules
await asyncio.sleep(0.1)
async with open_endpoint(policy) as endpoint:
    if task.id == "5":
        await asyncio.create_task(blocking(endpoint))
    await asyncio.to_thread(post, endpoint)
"""
POSTING = """
import http.client, json
from burnish import open_endpoint

def post(endpoint):
    connection = http.client.HTTPConnection(endpoint.base_url.split("/")[2])
    body = json.dumps({"model": "policy", "messages": [{"role": "user", "content": "slowly"}]})
    headers = {"Authorization": f"Bearer {endpoint.api_key}", "Content-Type": "application/json"}
    connection.request("POST", "/v1/chat/completions", body, headers)
    assert connection.getresponse().status == 200

async def blocking(endpoint):
    post(endpoint)
"""


def test_in_a_worker_the_wait_for_the_model_is_not_the_episodes_time(project):
    class Slow(Script):
        async def _reply(self, question, turn):
            await asyncio.sleep(7 * (question.messages[0]["content"] == "slowly"))
            return await super()._reply(question, turn)

    write(project, IN_A_WORKER, POSTING)
    endings = play(project, respondent=Slow, timeout_seconds=6.0, workers=1)
    blocked = endings.pop(5)
    assert isinstance(blocked, Fault) and "blocks its event loop" in blocked.text
    assert [ending.score for ending in endings] == [n for n in range(12) if n != 5]


def train_and_check_invariant_2(project, monkeypatch, steps):
    """Gives the rollouts, having compared what the learner got with what the sampler drew."""
    drawn, trained = Counter(), []
    sample, update = LocalSampler.sample, Learner.update

    async def noting_samples(self, request, *others):
        result = await sample(self, request, *others)
        drawn[request.prompt, result.tokens] += 1
        return result

    def noting_examples(self, examples, *others, **keywords):
        trained.extend(example.rollout for example in examples)
        return update(self, examples, *others, **keywords)

    monkeypatch.setattr(LocalSampler, "sample", noting_samples)
    monkeypatch.setattr(Learner, "update", noting_examples)
    sizes = {"train__max_steps": steps, "train__prompts_per_step": 2, "train__group_size": 4}
    train(project, **sizes, eval__max_examples=0, compute__dtype="float32", environment__workers=1)
    turns = [turn for rollout in trained for turn in rollout.turns]
    assert len(trained) == 8 * steps
    assert Counter((turn.prompt, turn.sample.tokens) for turn in turns) == drawn
    assert all(all(map(continues, one.turns, one.turns[1:])) for one in trained)
    assert [line["step"] for line in project.lines()] == list(range(1, steps + 1))
    assert all(line["logprob_mismatch"] < 1e-4 < line["grad_norm"] for line in project.lines())
    return trained


def test_the_example_agent_is_trained_on_exactly_what_it_was_told(project, monkeypatch):
    project.model = save_model(project.folder / "model", max_position_embeddings=2048)
    shutil.rmtree(project.folder / "data")
    shutil.copytree(EXAMPLE, project.folder / "data")
    code = (EXAMPLE / "environment.py").read_text()
    # A random model never adds correctly, so it is paid for something that it does vary.
    code = code.replace("else 0.0", "else sum(map(ord, answer)) % 997 / 997")
    project.write("data/environment.py", code.replace("range(2, 10)", "range(1)"))
    project.configure("grpo")
    trained = train_and_check_invariant_2(project, monkeypatch, steps=3)
    assert {len(rollout.turns) for rollout in trained} == {2}
    assert not any(
        b"sk-" in path.read_bytes() for path in project.run.rglob("*.*") if path.is_file()
    )
