"""Real bubblewrap. On Linux these never skip."""

import asyncio
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import containment
import psutil
import pytest
from containment import alive, marker

import burnish
from burnish import InputError, RunError, open_sandbox
from burnish.envs.sandboxes import archives
from burnish.envs.sandboxes.processes import MAX_STRAYS
from burnish.envs.sandboxes.protocol import SandboxError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")


def within(use, **settings):
    async def main():
        async with open_sandbox(**settings) as box:
            return await use(box)

    return asyncio.run(main())


def output_of(command, **settings):
    return within(lambda box: box.run(command), **settings).output


@pytest.mark.parametrize("check", containment.CHECKS, ids=lambda check: check.__name__)
def test_containment(check, tmp_path):
    asyncio.run(check(tmp_path))


@pytest.mark.skipif(os.geteuid() != 0, reason="the checks above ran as an ordinary user")
def test_containment_for_an_ordinary_user():
    done = subprocess.run([sys.executable, containment.__file__], capture_output=True, text=True)
    assert done.stdout.split() == [check.__name__ for check in containment.CHECKS], done.stderr


def test_files_and_background_processes_last_until_they_are_ended():
    async def use(box):
        await box.run(f"echo one >file; cd /tmp; X=1; sleep {marker(3)} &")
        assert (await box.run("cat file; pwd; echo $X")).output == "one\n/app\n\n"
        assert alive(marker(3))
        await box.end_processes()
        assert not alive(marker(3))
        return await box.run("cat file >&2; exit 7")

    assert within(use) == burnish.CommandResult("one\n", 7)


def test_background_processes_neither_block_nor_use_up_the_hosts_descriptors():
    async def use(box):
        await box.run("{ sleep 0.1; head -c 100k /dev/zero && touch written; } &")
        async with asyncio.timeout(30):
            while (await box.run("sleep 0.1; ls")).output != "written\n":
                pass
        await box.end_processes()
        await box.run("true")
        before = psutil.Process().num_fds()
        for _ in range(2 * MAX_STRAYS):
            await box.run("sleep 99 &")
        return psutil.Process().num_fds() - before

    assert 0 < within(use) <= MAX_STRAYS


def test_text_stays_text():
    odd = "-a 'b' \"$(touch c)\" `d`\né"

    async def use(box):
        assert (await box.run('printf %s "$ODD"', variables={"ODD": odd})).output == odd
        assert (await box.run('cat; printf %s "$PWD"', stdin=odd)).output == f"{odd}/{odd}"
        assert (await box.run("wc -c", stdin=b"x" * 3_000_000)).output == "3000000\n"
        assert (await box.run("true", stdin=b"x" * 3_000_000)).status == 0
        assert (await box.run(r"printf '\xff'")).output == "\ufffd"
        assert (await box.run("--version")).status == 127
        return [(await box.run(one)).status for one in ("a\0b", "#" * 200_000, "echo \ud800")]

    assert within(use, workdir=f"/{odd}") == [126, 126, 0]


def test_commands_go_on_without_their_working_folder():
    async def use(box):
        await box.run("rmdir /app")
        return await box.run("pwd")

    assert within(use).output == "/\n"


def test_files_are_copied_in_and_out(tmp_path):
    (source := tmp_path / "in/deep").mkdir(parents=True)
    (source / "run me").write_text("#!/bin/sh\necho ran\n")
    (source / "run me").chmod(0o700)
    (tmp_path / "secret").write_text("classified")
    (tmp_path / "in/link").symlink_to(tmp_path / "secret")

    async def use(box):
        await box.copy_in(tmp_path / "in", "/new/place")
        await box.copy_in(source / "run me", "-other")
        ran = await box.run("'/new/place/deep/run me'; ./-other; cat /new/place/link")
        assert ran.output.startswith("ran\nran\ncat:")
        await box.run("mkdir -p out/a; echo 1 >out/a/b; ln out/a/b out/c; cp ./-other out/")
        await box.copy_out("out", tmp_path / "back/out")
        await box.copy_out("/app/out/c", tmp_path / "one")

    within(use)
    assert [(tmp_path / n).read_text() for n in ("back/out/a/b", "back/out/c", "one")] == [
        "1\n"
    ] * 3
    assert os.access(tmp_path / "back/out/-other", os.X_OK)


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("mkdir out; ln -s /etc out/link", "not a plain file"),
        ("mkdir out; mkfifo out/pipe", "not a plain file"),
        ("true", "No such file"),
        ("truncate -s 2M out", "A copy is limited"),
    ],
)
def test_a_bad_copy_writes_nothing_on_the_host(tmp_path, monkeypatch, command, complaint):
    monkeypatch.setattr(archives, "MAX_BYTES", 2**20)

    async def use(box):
        await box.run(command)
        await box.copy_out("out", tmp_path / "out")

    with pytest.raises(RunError, match=complaint):
        within(use)
    assert not list(tmp_path.iterdir())


def test_a_sandbox_that_dies_is_an_error_and_no_exit_status():
    async def use(box):
        asyncio.get_running_loop().call_later(0.3, box._holder.kill)
        with pytest.raises(SandboxError, match="ended by itself"):
            await box.run("sleep 30")
        with pytest.raises(SandboxError):
            await box.run("true")
        return box

    with pytest.raises(SandboxError, match="not running"):
        asyncio.run(within(use).run("true"))


def test_nothing_is_left_by_episodes_that_end_or_are_cancelled_at_any_moment():
    async def episode(seconds):
        async with asyncio.timeout(seconds), open_sandbox() as box:
            await box.run(f"sleep {marker(4)} &")
            await box.run(f"sleep {marker(4)}")

    async def main():
        me = psutil.Process()
        await asyncio.gather(episode(0.1), return_exceptions=True)
        before = me.num_fds(), me.children(recursive=True)
        for first in range(4):
            waits = [(first + 4 * n) ** 2 / 2000 for n in range(6)]
            ended = await asyncio.gather(*map(episode, waits), return_exceptions=True)
            assert {type(one) for one in ended} == {TimeoutError}
        assert (me.num_fds(), me.children(recursive=True)) == before

    asyncio.run(main())
    assert not alive(marker(4))


@pytest.mark.parametrize("also", ["true", "kill -STOP -1"])
def test_nothing_outlives_a_killed_run(also):
    program = (
        "import asyncio, burnish, sys\n"
        "async def main():\n"
        "    async with burnish.open_sandbox() as box:\n"
        "        await box.run(input())\n"
        "asyncio.run(main())"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE) as run:
        run.stdin.write(f"setsid sleep 99 & {also}; sleep {marker(5)}$((1)); :\n".encode())
        run.stdin.flush()
        while not alive(f"{marker(5)}1"):
            assert run.poll() is None
            time.sleep(0.1)
        family = psutil.Process(run.pid).children(recursive=True)
        run.kill()
    left = psutil.wait_procs(family, timeout=10)[1]
    assert [one for one in left if one.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize(
    "ending", ["raise asyncio.CancelledError", "time.sleep(0.5); os.kill(os.getpid(), 9)"]
)
def test_nothing_outlives_a_start_that_is_broken_off(ending, tmp_path):
    program = (
        "import asyncio, os, time, burnish\n"
        "from burnish.envs.sandboxes.bubblewrap import runtime\n"
        f"async def broken(pipe): {ending}\n"
        "runtime._read_object = broken\n"
        "asyncio.run(burnish.open_sandbox().__aenter__())"
    )
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    assert subprocess.run([sys.executable, "-c", program], env=variables).returncode
    assert list(tmp_path.glob("burnish/images/*/files"))
    psutil.wait_procs(alive(str(tmp_path)), timeout=5)
    assert not alive(str(tmp_path))


def test_without_bubblewrap_it_says_how_to_install_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="apt install bubblewrap"):
        output_of("true")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"kind": "dokcer"}, "Did you mean 'docker'"),
        ({"image": "ubuntu"}, "cannot run the image 'ubuntu'"),
        ({"image": Path("nowhere")}, "no Dockerfile"),
        ({"memory_mb": 0}, "memory_mb cannot be 0"),
        ({"disk_mb": "1G"}, "disk_mb cannot be '1G'"),
        ({"workdir": "app"}, "not absolute"),
        ({"workdir": "/usr/new"}, "Read-only"),
        ({"variables": {"A": 1}}, "'A' cannot be set"),
    ],
)
def test_bad_settings_are_refused(settings, complaint):
    with pytest.raises(InputError, match=complaint):
        output_of("true", **settings)


def test_the_guides_reward_runs_code_against_tests(project):
    page = (Path(__file__).parents[1] / "docs/sandboxes.md").read_text()
    project.write("data/environment.py", re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0])
    rows = [
        {"input": f"Add {n}.", "output": f"add() {{ echo $(($1 + {n})); }}", "metadata": cases}
        for n in range(1, 5)
        if (cases := {"cases": [["add 1", str(n + 1)], ["add 10", str(n + 10)]]})
    ]
    project.rows("train", rows[:3])
    project.rows("dev", rows[3:])
    report = burnish.check_environment("data", max_calls=24, quiet=True)
    assert (report.status, report.played > 0) == ("pass", True), report.findings
