"""Docker, Podman and Modal: for real where they exist, and over stand-ins made of bubblewrap."""

import asyncio
import inspect
import json
import os
import re
import shutil
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import cache, wraps
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import modal
import psutil
import pytest
from modal._resources import convert_fn_config_to_resources_config
from modal.container_process import ContainerProcess
from modal.io_streams import MAX_BUFFER_SIZE, StreamReader, StreamWriter
from modal.sandbox._common import _validate_exec_args

from burnish.envs.sandboxes import modal as backend
from burnish.envs.sandboxes.capture import Capture
from burnish.envs.sandboxes.containers import disk, framing
from burnish.envs.sandboxes.opening import require, running
from burnish.envs.sandboxes.protocol import (
    BadEnvironment,
    CommandResult,
    CopyError,
    Recipe,
    SandboxError,
)
from burnish.envs.sandboxes.shell import Execution
from burnish.errors import InputError

REAL = ["docker", "podman", "modal"]
CLIENTS = {name: shutil.which(name) for name in ("docker", "podman")}
FULL = {"memory_mb": 200, "disk_mb": 30, "processes": 40, "cpus": 1.5, "workdir": "/work"}

# Keeps the files and processes apart as an engine would, but has no users or cgroups.
CLIENT = """
import json, os, signal, sys, time
from pathlib import Path

home, words = Path(__file__).parent, sys.argv[1:]
state = json.loads((home / "state.json").read_text())
with (home / "calls.jsonl").open("a") as log:
    log.write(json.dumps(words) + "\\n")
name = next((word for word in words if word.startswith("burnish-")), None)
if (fault := state["faults"].get(words[0])) is not None:
    time.sleep(60) if fault == "hang" else sys.exit(fault)
if words[0] == "info":
    print("WARNING: something\\n" + json.dumps(state["info"], indent=2))
elif words[0] in ("build", "pull"):
    time.sleep(0.2)
    (home / "made").touch()
elif words[0] == "image":
    if not (state["has_image"] or (home / "made").exists()):
        sys.exit("No such image")
    print(json.dumps({"Id": "IMAGE", "Config": state["config"]}))
elif words[0] == "container":
    print(sum(path.lstat().st_size for path in (home / name).rglob("*")))
elif words[0] == "run":
    (home / name / "tmp").mkdir(parents=True)
    os.dup2(os.open(home / f"{name}.json", os.O_WRONLY | os.O_CREAT), 9)
    root = "--dir /tmp" if "--in-memory" in words else f"--bind {home / name} /"
    options = f"--unshare-all --uid 0 --as-pid-1 --info-fd 9 {root} --proc /proc"
    for path in filter(os.path.exists, "/usr /bin /lib /lib64 /dev/null /dev/zero".split()):
        options += f" {'--dev-bind' if path.startswith('/dev') else '--ro-bind'} {path} {path}"
    command = ["env", "bash", *words[words.index("IMAGE") + 1 :]]
    os.execvpe("bwrap", ["bwrap", *options.split(), *command], {"PATH": "/usr/bin:/bin"})
elif words[0] == "exec":
    entry = ["nsenter", "-t", str(json.loads((home / f"{name}.json").read_text())["child-pid"])]
    entry += state["entry"]
    given = {"PATH": "/usr/bin:/bin", "HTTP_PROXY": "", "HOME": "/wrong"}
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvpe("nsenter", [*entry, *words[words.index(name) + 1 :]], given)
"""
ENTRY = ["-U", "-m", "-p", "-n", "-r", "-w", "--preserve-credentials", "setsid"]
INFO = {
    "docker": dict.fromkeys(("MemoryLimit", "SwapLimit", "PidsLimit", "CpuCfsQuota"), True)
    | {"NCPU": 2},
    "podman": {"host": {"cgroupControllers": ["cpu", "memory", "pids"], "cpus": 2}},
}


def synchronously(test):
    @wraps(test)
    def run(*arguments, **named):
        asyncio.run(test(*arguments, **named))

    return run


@cache
def lack_of(kind):
    if kind == "modal" and os.environ.get("BURNISH_TEST_MODAL") != "1":
        return "Modal costs money: set BURNISH_TEST_MODAL=1"
    try:
        asyncio.run(require(kind))
    except InputError as error:
        return error.cause
    return None


class StandInClient:
    def __init__(self, folder, kind):
        self.folder, self.path = folder, folder / kind
        folder.mkdir()
        self.path.write_text(f"#!{sys.executable} -IS\n{CLIENT}")
        self.path.chmod(0o755)
        self.state = {"info": INFO[kind], "config": {}, "faults": {}, "has_image": True}
        self.set(entry=ENTRY)

    def set(self, **state):
        self.state |= state
        (self.folder / "next.json").write_text(json.dumps(self.state))
        (self.folder / "next.json").replace(self.folder / "state.json")

    def calls(self, verb=None):
        calls = map(json.loads, (self.folder / "calls.jsonl").read_text().splitlines())
        return [call for call in calls if verb in (None, call[0])]


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    if lack := lack_of("bubblewrap"):
        pytest.skip(lack)
    monkeypatch.setattr(disk, "INTERVAL_SECONDS", 0.2)

    def install(kind="docker"):
        client = StandInClient(tmp_path / "engine", kind)
        monkeypatch.setenv("PATH", f"{client.folder}{os.pathsep}{os.environ['PATH']}")
        return client

    return install


def bound(real, act, is_method=True):
    """Takes only the calls that the SDK's own async function takes."""
    signature = inspect.signature(real.aio)
    has_self = is_method and "self" in signature.parameters

    async def aio(*arguments, **named):
        signature.bind(*[None] * has_self, *arguments, **named)
        return await act(*arguments, **named)

    return SimpleNamespace(aio=aio)


def method_of(kind, name):
    return getattr(kind.__new__(kind), name)


class StandInProcess:
    def __init__(self, process, text):
        self.process, self.text, self.waiting, self.is_closed = process, text, b"", False
        self.stdin = self.stdout = self
        self.drain = bound(method_of(StreamWriter, "drain"), self._drain)
        self.read = bound(method_of(StreamReader, "read"), process.stdout.read)
        self.wait = bound(method_of(ContainerProcess, "wait"), self._wait)

    async def _wait(self):
        status = await self.process.wait()
        return status if status >= 0 else 128 - status

    def write(self, data):
        self.waiting += data
        assert len(self.waiting) <= MAX_BUFFER_SIZE and not self.is_closed

    def write_eof(self):
        self.is_closed = True

    async def _drain(self):
        data, self.waiting = self.waiting, b""
        self.process.stdin.write(data)
        await self.process.stdin.drain()
        if self.is_closed:
            self.process.stdin.close()

    async def __aiter__(self):
        while chunk := await self.process.stdout.read(2**16):
            yield chunk.decode() if self.text else chunk


class StandInModal:
    """Replaces the SDK's calls that would reach the service. Its images are the real, lazy ones."""

    def __init__(self, client, patch):
        self.client, self.created, self.fault = client, [], None
        create = bound(modal.Sandbox.create, self._create)
        patch.setattr(modal.Sandbox, "create", create)
        patch.setattr(modal.App, "lookup", bound(modal.App.lookup, self._lookup))
        build = bound(modal.Image.from_registry("some").build, self._build)
        patch.setattr(modal.Image, "build", build)
        patch.setattr(backend, "_image_bytes", {})

    async def _lookup(self, name, **_):
        return name

    async def _build(self, app):
        if self.fault:
            raise self.fault
        return SimpleNamespace(object_id="im-1")

    async def _create(self, *command, **options):
        convert_fn_config_to_resources_config(
            cpu=options["cpu"], memory=options["memory"], gpu=None
        )
        name, processes = f"burnish-{len(self.created)}", []

        async def spawn(*words, text=True, env=None):
            _validate_exec_args(words)
            pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
            processes.append(await asyncio.create_subprocess_exec(*words, env=env, **pipes))
            return StandInProcess(processes[-1], text)

        async def execute(*words, text=True, workdir=None):
            if main.process.returncode is not None:
                raise modal.exception.NotFoundError("Sandbox has finished")
            pid = json.loads((self.client.folder / f"{name}.json").read_text())["child-pid"]
            entry = ("nsenter", "-t", str(pid), *ENTRY)
            return await spawn(*entry, *words, text=text, env={"PATH": "/usr/bin:/bin"})

        async def poll():
            with suppress(TimeoutError):
                await asyncio.wait_for(main.process.wait(), 0.1)
            return main.process.returncode

        async def terminate():
            main.process.stdin.close()
            await main.process.wait()

        async def detach():
            await asyncio.gather(*(process.communicate(b"") for process in processes))

        # As there, the main process is not the first.
        first = (str(self.client.path), "run", "--in-memory", name, "IMAGE")
        main = await spawn(*first, "-c", '"$@"; exit', "init", *command)
        acts = {"exec": execute, "poll": poll, "terminate": terminate, "detach": detach}
        methods = {key: bound(method_of(modal.Sandbox, key), act) for key, act in acts.items()}
        self.created.append(SimpleNamespace(stdin=main, stdout=main, options=options, **methods))
        return self.created[-1]


@pytest.fixture
def service(stand_in, monkeypatch):
    return StandInModal(stand_in(), monkeypatch)


@pytest.fixture(params=[*REAL, "docker-stand-in", "modal-stand-in"])
def kind(request):
    if request.param == "docker-stand-in":
        request.getfixturevalue("stand_in")()
    elif request.param == "modal-stand-in":
        request.getfixturevalue("service")
    elif lack := lack_of(request.param):
        pytest.skip(lack)
    return request.param.removesuffix("-stand-in")


@pytest.fixture(params=REAL)
def real(request):
    if lack := lack_of(request.param):
        pytest.skip(lack)
    return request.param


@pytest.fixture
def context(tmp_path):
    (folder := tmp_path / "context").mkdir()
    (folder / "Dockerfile").write_text(
        "FROM docker.io/python:3.12-slim\nENV MADE=here\n"
        'WORKDIR /srv\nUSER nobody\nENTRYPOINT ["false"]\n'
    )
    return folder


async def start(kind, **recipe):
    async with running(kind, Recipe(**recipe)):
        pass


SLEEPERS = "grep -lx sleep /proc/[0-9]*/comm | wc -l"


@synchronously
async def test_commands(kind, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "kept")
    odd = 'it\'s $HOME {0}\n"é" \\'
    async with running(kind, Recipe(variables={"ODD": odd, "BOTH": "recipe"})) as box:
        assert await box.run("pwd; echo b >&2; echo c >f") == CommandResult("/app\nb\n", 0)
        assert await box.run("cat f -; exit 125", stdin="\0d") == CommandResult("c\n\0d", 125)
        shown = 'printf "%s|" "$ODD" $BOTH ${HOST_SECRET-no} ${HTTP_PROXY-no}'
        result = await box.run(shown, variables={"BOTH": "command", "PATH": "/none"})
        assert result.output == f"{odd}|command|no|no|"
        assert "_burnish" not in (await box.run("env")).output
        assert (await box.run("#" * 99_000 + "\necho long")).output == "long\n"
        assert (await box.run("true", stdin=bytes(3 * 2**20))).status == 0
        assert (await box.run("kill -9 $$")).status == 137
        assert (await box.run("kill -9 $PPID")).status == 137
        assert (await box.run("head -c 5000 /dev/zero", max_output=100)).omitted_bytes == 4900
        assert (await box.run("tail -n +2 /proc/net/route | grep -v ^lo")).output == ""
        await box.run("rm -r /app")
        assert await box.run("pwd") == CommandResult("/\n", 0)
    with pytest.raises(SandboxError, match="not running"):
        await box.run("true")


@synchronously
async def test_background_processes_last_until_a_cut_off(kind):
    async with running(kind, Recipe()) as box:
        talker = "(until [ -e go ]; do sleep 0.05; done; echo late; exec sleep 600) & echo early"
        assert await box.run(talker) == CommandResult("early\n", 0)
        assert (await box.run(f"touch go; sleep 0.5; {SLEEPERS}")).output == "1\n"
        result = await box.run("echo begun; setsid sleep 600 & sleep 600", timeout=1.5)
        assert result == CommandResult("begun\n", None, "time")
        assert (await box.run(f"ls; {SLEEPERS}")).output == "go\n0\n"


@synchronously
async def test_copies(kind, tmp_path):
    data = bytes(range(256)) * 12_000  # with Podman's keys for detaching
    (tmp_path / "in").mkdir()
    (tmp_path / "in/data").write_bytes(data)
    async with running(kind, Recipe(workdir="/new/place")) as box:
        await box.copy_in(tmp_path / "in", "/new/place/in")
        assert (await box.run(f"ls in; ls {tmp_path} 2>/dev/null")).output == "data\n"
        await box.copy_out("in", tmp_path / "out")
    assert (tmp_path / "out/data").read_bytes() == data


@synchronously
async def test_disk_limit(kind):
    async with running(kind, Recipe(disk_mb=2)) as box:
        assert (await box.run("head -c 3M /dev/zero >a; s=$?; rm a; exit $s")).status == 153
        result = await box.run("for n in a b c; do head -c 1M /dev/zero >$n; done; sleep 600")
        assert result.cut_off == "disk"
        assert (await box.run("echo more >d")).status != 0
        assert (await box.run("rm a b c")).status == 0
        assert await box.run("echo more >d; cat d") == CommandResult("more\n", 0)


@synchronously
async def test_memory_limit(real):
    async with running(real, Recipe(memory_mb=128)) as box:
        try:
            assert (await box.run("python3 -c \"b'x' * 2**30\"")).status == 137
        except SandboxError:
            assert real == "modal"  # which may end the whole sandbox


@synchronously
async def test_process_limit(real):
    async with running(real, Recipe(processes=16)) as box:
        result = await box.run("for n in {1..60}; do sleep 600 & done; sleep 5", timeout=10)
        assert result.status != 0
        assert int((await box.run(SLEEPERS)).output) <= 16


@synchronously
async def test_built_image(real, context):
    async with running(real, Recipe(image=context, workdir="/srv/new")) as box:
        await box.copy_in(context, "/tests")
        result = await box.run("touch mine && echo $MADE $PWD /tests/*")
        assert result.output == "here /srv/new /tests/Dockerfile\n"
    (context / "Dockerfile").write_text("FROM docker.io/python:3.12-slim\nRUN false\n")
    with pytest.raises(BadEnvironment):
        await start(real, image=context)


@pytest.mark.parametrize("kind", ["docker", "podman", "docker-stand-in"], indirect=True)
def test_a_killed_run_leaves_nothing(kind):
    program = f"""
import asyncio, burnish
async def main():
    async with burnish.open_sandbox({kind!r}) as box:
        await box.run("sleep 600 &")
        print(box.name, flush=True)
        await box.run("sleep 600")
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as run:
        name = run.stdout.readline().decode().strip()
        left = psutil.Process(run.pid).children(recursive=True)
        run.kill()
    assert name and left
    deadline = time.monotonic() + 20
    while left and time.monotonic() < deadline:
        time.sleep(0.05)
        left = [process for process in left if is_alive(process)]
    assert not left
    assert subprocess.run([kind, "exec", name, "true"], capture_output=True).returncode


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@synchronously
async def test_marks_are_found_wherever_the_output_is_split():
    for size in (1, 5, 33, 1000):
        frame = framing.Frame(execution := Execution("printf out; exit 7", b"", {}, Capture(99)))
        done = subprocess.run(
            framing.LAUNCHER, input=frame.request("/", {}, 0), capture_output=True
        )
        heard = b"a warning" + done.stdout + b"later"
        for place in range(0, len(heard), size):
            frame.hear(heard[place : place + size])
        assert (execution.output.text(), frame.ended.result()) == ("out", 7)


async def calls_of(client, context):
    """Every kind of call that the backend makes."""
    kind = client.path.name
    client.set(has_image=False, config={"User": "0", "Volumes": {"/tmp": {}}})
    await start(kind, image="some/image:1", network=True)
    (client.folder / "made").unlink()
    async with running(kind, Recipe(image=context, variables={"A": "hush"}, **FULL)) as box:
        assert (await box.run("echo $A $B", variables={"B": "muted"})).output == "hush muted\n"
    client.set(faults={"run": "no room"})
    with pytest.raises(SandboxError, match=r"did not start\. no room"):
        await start(kind)
    verbs = {"info", "image", "pull", "build", "run", "exec", "container", "rm"}
    assert {call[0] for call in client.calls()} == verbs
    assert not any(value in str(client.calls()) for value in ("hush", "muted"))
    return client.calls()


@pytest.mark.parametrize("name", CLIENTS)
@synchronously
async def test_the_real_client_takes_every_option(name, stand_in, context, tmp_path):
    if not CLIENTS[name]:
        pytest.skip(f"{name} is not installed")
    variables = {"DOCKER_HOST": f"unix://{tmp_path}/none", "DOCKER_CONFIG": str(tmp_path)}

    def is_taken(call):
        if name == "podman":  # it has no engine to miss, but reads all options before it helps
            verbs = 1 + (call[0] in ("image", "container"))
            command = [CLIENTS[name], *call[:verbs], "--help", *call[verbs:]]
            return not subprocess.run(command, capture_output=True).returncode
        done = subprocess.run([CLIENTS[name], *call], env=variables, capture_output=True, text=True)
        return f"{tmp_path}/none" in done.stderr + done.stdout

    calls = await calls_of(stand_in(name), context)
    calls = {tuple(re.sub(r"IMAGE|burnish-\w+", "some", word) for word in call) for call in calls}
    assert [call for call in calls if not is_taken(call)] == []
    assert not is_taken(["run", "--no-such-option", "image"])


@synchronously
async def test_what_the_real_docker_client_asks_of_an_engine(stand_in, tmp_path_factory):
    if not CLIENTS["docker"]:
        pytest.skip("docker is not installed")
    client, folder, asked = stand_in(), tmp_path_factory.mktemp("d"), []
    await start("docker", **FULL)
    proxies = {"default": {"httpProxy": "http://secret.invalid", "allProxy": "secret.invalid"}}
    (folder / "config.json").write_text(json.dumps({"proxies": proxies}))

    class Recorder(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nApi-Version: 1.44\r\n\r\n")

        def do_POST(self):
            asked.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.wfile.write(b"HTTP/1.0 500 Recorded\r\n\r\n")

    with socketserver.UnixStreamServer(str(folder / "s"), Recorder) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        variables = {"DOCKER_HOST": f"unix://{folder}/s", "DOCKER_CONFIG": str(folder)}
        call = [word.replace("IMAGE", "image") for word in client.calls("run")[0]]
        try:
            subprocess.run(
                [CLIENTS["docker"], *call], env=variables, capture_output=True, timeout=20
            )
        finally:
            server.shutdown()
    [config] = asked
    host = config["HostConfig"]
    assert "secret" not in str(config)
    assert config["StdinOnce"] and host["AutoRemove"]  # together they clear up after a killed run
    assert (config["Entrypoint"], config["User"], host["Init"]) == (["bash"], "0:0", False)
    assert host["Memory"] == host["MemorySwap"] == 200 * 2**20
    assert (host["PidsLimit"], host["NanoCpus"], host["NetworkMode"]) == (43, 1.5e9, "none")
    assert {"Name": "fsize", "Soft": 30 * 2**20, "Hard": 30 * 2**20} in host["Ulimits"]
    assert (host["CapDrop"], host["SecurityOpt"]) == (["ALL"], ["no-new-privileges"])
    assert host["LogConfig"]["Type"] == "none" and not host["Binds"]


@synchronously
async def test_an_engine_that_is_missing_or_unreachable(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.delenv("DOCKER_CONTEXT", raising=False)
    if CLIENTS["docker"]:
        with pytest.raises(InputError, match=r"cannot be reached.*/none"):
            await require("docker")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "modal", None)
    for kind, mend in zip(REAL, ["docker.io", "install podman", r"burnish\[modal\]"], strict=True):
        with pytest.raises(InputError, match=mend):
            await require(kind)


@synchronously
async def test_an_image_is_built_once(stand_in, context):
    (client := stand_in()).set(has_image=False)
    await asyncio.gather(*(start("docker", image=context) for _ in range(3)))
    assert len(client.calls("build")) == 1
    (context / "more").touch()
    await start("docker", image=context)
    assert len({call[-1] for call in client.calls("image")}) == 2


@pytest.mark.parametrize(
    ("state", "recipe", "error", "text"),
    [
        ({"faults": {"build": "step 2 failed"}}, {"image": Path()}, BadEnvironment, "step 2"),
        (
            {"faults": {"build": "hang"}},
            {"image": Path(), "build_seconds": 0.3},
            BadEnvironment,
            "0.3 s",
        ),
        ({"faults": {"pull": "manifest unknown"}}, {}, BadEnvironment, "Check its name"),
        ({"faults": {"pull": "http://a/manifests/b: timeout"}}, {}, SandboxError, "network"),
        ({"faults": {"info": "refused"}}, {}, SandboxError, "cannot be reached. refused"),
        ({"faults": {"run": "executable file not found"}}, {}, BadEnvironment, "needs bash"),
        ({"info": INFO["docker"] | {"PidsLimit": False}}, {}, InputError, "cannot limit pids"),
        ({"info": INFO["podman"]}, {}, InputError, "is Podman"),
        ({}, {"image": "--privileged"}, BadEnvironment, "not the name"),
        ({}, {"workdir": "/proc/none"}, BadEnvironment, "/proc/none"),
        ({}, {"variables": {"a.b": ""}}, InputError, "'a.b' cannot be set"),
        ({}, {"cpus": 0}, InputError, "cpus cannot be 0"),
    ],
)
@synchronously
async def test_a_start_that_fails(stand_in, context, monkeypatch, state, recipe, error, text):
    monkeypatch.chdir(context)
    stand_in().set(has_image=False, **state)
    with pytest.raises(error, match=text):
        await start("docker", **recipe)


@synchronously
async def test_the_images_settings_and_an_engines_faults(stand_in):
    client = stand_in()
    client.set(config={"User": "nobody", "WorkingDir": "/tmp", "Env": ["no_proxy=a", "HOME=/h"]})
    async with running("docker", Recipe(image="some")) as box:
        assert (await box.run("echo $PWD $no_proxy $HOME")).output == "/tmp a /h\n"
        assert client.calls("exec")[-1][2:4] == ["--user", "nobody"]
        with pytest.raises(CopyError, match="Read-only"):
            await box.copy_in(__file__, "/usr/copy")
        assert [call[3] for call in client.calls("exec")[-2:]] == ["nobody", "0:0"]
        await box.run("(until [ -e go ]; do sleep 0.05; done; yes) &")
        assert (await box.run("touch go; sleep 600")).cut_off == "output"
        client.set(faults={"exec": "the engine broke"})
        with pytest.raises(SandboxError, match=r"could not start a command.*the engine broke"):
            await box.run("true")


@synchronously
async def test_a_size_that_cannot_be_measured_is_a_fault(stand_in, monkeypatch):
    client = stand_in()
    monkeypatch.setattr(disk, "INTERVAL_SECONDS", 0.01)
    async with running("docker", Recipe()) as box, asyncio.timeout(20):
        client.set(faults={"container": "no size"})
        with pytest.raises(SandboxError, match="cannot be measured"):
            while True:
                await box.run("sleep 0.1")


@synchronously
async def test_what_modal_is_asked_for(service, context):
    await start("modal", image=context, **FULL)
    await start("modal", network=True)
    limits = [
        [box.options[key] for key in ("block_network", "memory", "cpu")] for box in service.created
    ]
    assert limits == [[True, (128, 200), (0.125, 1.5)], [False, (128, 1024), None]]
    for recipe in ({"memory_mb": 64}, {"cpus": 0.1}):
        with pytest.raises(BadEnvironment, match=f"Modal cannot limit {next(iter(recipe))}"):
            await start("modal", **recipe)
    for service.fault, error, text in [
        (modal.exception.ImageBuildError("step 2", "im-1"), BadEnvironment, "step 2"),
        (modal.exception.AuthError("no token"), InputError, "modal token new"),
        (modal.exception.ConnectionError("no route"), SandboxError, "no route"),
    ]:
        with pytest.raises(error, match=text):
            await start("modal")


@synchronously
async def test_modals_sandbox_limits_processes_and_ends_without_its_lease(service, monkeypatch):
    monkeypatch.setattr(backend, "LEASE_SECONDS", 2)
    monkeypatch.setattr(backend, "RENEWAL_SECONDS", 0.2)
    async with running("modal", Recipe(processes=8)) as box:
        assert (await box.run("for n in {1..20}; do sleep 600 & done; sleep 600")).status == 137
        assert (await box.run(f"sleep 1.2; {SLEEPERS}")).output == "0\n"
        monkeypatch.setattr(backend, "RENEWAL_SECONDS", 600)  # as if the run had been killed
        with pytest.raises(SandboxError, match="ended by itself"):
            await box.run("sleep 600")
