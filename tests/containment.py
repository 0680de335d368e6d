"""What a sandbox must hold in. As a program, it checks the same as an ordinary user."""

import asyncio
import codecs
import ctypes
import os
import socket
import sys
import tempfile
from pathlib import Path

import psutil

import burnish.envs.sandboxes.bubblewrap.sandbox  # noqa: F401 (that user may not read the source)
from burnish import open_sandbox

ORDINARY_USER = 4242
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def alive(marker):
    found = psutil.process_iter(["cmdline"])
    return [one for one in found if any(marker in part for part in one.info["cmdline"] or ())]


def marker(number):
    """A length of sleep that no other process has."""
    return f"9{os.getpid():08}.{number}"


@check
async def the_hosts_files_and_variables_are_out_of_reach(folder):
    secret = folder / "secret"
    secret.write_text("classified")
    os.environ["OF_THE_HOST"] = "classified"
    try:
        async with open_sandbox() as box:
            ways = [secret, f"/proc/1/root{secret}", f"/proc/$PPID/root{secret}", f"/..{secret}"]
            for way in (*ways, "/etc/shadow", "/proc/1/fd/0", "/proc/1/environ"):
                assert (await box.run(f"cat {way}")).status == 1, way
            seen = await box.run("env; cat /proc/*/environ /proc/*/cmdline; ls /home /root /tmp")
            assert "classified" not in seen.output and folder.name not in seen.output
            assert (await box.run(f"mkdir -p {folder} && echo mine >{secret}")).status == 0
    finally:
        del os.environ["OF_THE_HOST"]
    assert secret.read_text() == "classified"


@check
async def system_folders_and_the_kernel_cannot_be_changed(_):
    async with open_sandbox() as box:
        for attempt in (
            *(
                f"touch {folder}/new"
                for folder in ("/usr/bin", "/bin", "/lib", "/dev", "/.burnish")
            ),
            *("mv /bin /old", "mv /etc /old", "rm /etc/ld.so.preload", "echo >/etc/ld.so.preload"),
            *("mount -o remount,rw /usr", "mount -t tmpfs more /tmp", "unshare --user true"),
            "test -w /proc/sys/kernel/core_pattern",
        ):
            assert (await box.run(attempt)).status, attempt


@check
async def a_loopback_server_is_out_of_reach_unless_asked_for(_):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"exec 3<>/dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        async with open_sandbox() as box:
            assert "refused" in (await box.run(connect)).output
        async with open_sandbox(network=True) as box:
            assert (await box.run(connect)).status == 0


@check
async def runaway_processes_are_limited_in_each_sandbox(_):
    async with open_sandbox(processes=20) as box, open_sandbox(processes=20) as neighbour:
        many = f"sh -c 'for n in $(seq 200); do sleep {marker(1)} & done'"
        assert "fork" in (await box.run(many)).output
        assert 10 < len(alive(marker(1))) < 20
        assert (await neighbour.run("true | true | true | true | true")).status == 0
        await box.run("bomb() { bomb | bomb & }; bomb; while :; do :; done", timeout=0.5)
        assert (await box.run("echo again")).output == "again\n"
        assert not alive(marker(1))


@check
async def memory_is_limited_over_all_processes(_):
    hold = "{{ head -c {}M /dev/zero; sleep {}; }} | tail -n 1 >/dev/null"
    async with open_sandbox(memory_mb=100) as box:
        assert (await box.run(hold.format(40, 0.2))).status == 0
        together = await box.run(f"for n in 1 2 3 4; do {hold.format(40, 30)} & done; wait")
        assert (together.cut_off, together.status) == ("memory", None)
        assert (await box.run("tail /dev/zero")).cut_off == "memory"
        assert (await box.run("ipcmk --shmem 1G")).status  # which no process would be charged for
        assert (await box.run("true")).status == 0


@check
async def output_is_cut_in_the_middle_and_a_flood_is_ended(_):
    async with open_sandbox() as box:
        result = await box.run("seq 100000", max_output=20)
        assert result.output == "1\n2\n3\n4\n5\n\n[… 588,875 bytes left out …]\n99\n100000\n"
        assert (result.status, result.omitted_bytes) == (0, 588_875)
        flood = await box.run("cat /dev/zero", max_output=100)
        assert flood.cut_off == "output" and len(flood.output) < 200


@check
async def disk_use_is_limited_wherever_it_is_written(_):
    async with open_sandbox(disk_mb=4) as box:
        for path in ("big", "/big", "/tmp/big", "/dev/shm/big", "/etc/big"):
            result = await box.run(f"cat /dev/zero >{path}; wc -c <{path}; rm {path}")
            assert "No space left" in result.output and int(result.output.split()[-1]) <= 4 * 2**20
        assert "No space left" in (await box.run("touch {1..5000}")).output


@check
async def a_deadline_ends_even_what_hides_from_it(_):
    async with open_sandbox() as box:
        hide = (
            f"echo kept >file; setsid sleep {marker(2)} & trap '' TERM; echo so far; kill -STOP -1"
        )
        result = await box.run(f"{hide}; sleep 99", timeout=1)
        assert (result.output, result.status, result.cut_off) == ("so far\n", None, "time")
        assert not alive(marker(2))
        await box.run("kill -KILL 1; kill -KILL -1")
        assert (await box.run("cat file")).output == "kept\n"


@check
async def an_image_is_shared_but_never_changed(folder):
    (folder / "Dockerfile").write_text("FROM debian\nWORKDIR /w\nRUN mkdir d && echo built >d/f\n")
    async with open_sandbox(image=folder) as first, open_sandbox(image=folder) as second:
        changed = await first.run("echo more >>d/f && cat d/f && rm -r d && echo ok >/dev/stderr")
        assert changed.output == "built\nmore\nok\n"
        assert (await second.run("cat d/f")).output == "built\n"


if __name__ == "__main__":
    asyncio.run(asyncio.to_thread(codecs.lookup, "utf-8-sig"))  # for the imports
    os.setgroups([])
    os.setgid(ORDINARY_USER)
    os.setuid(ORDINARY_USER)
    ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, as after a login
    os.chdir("/")
    with tempfile.TemporaryDirectory(dir="/tmp") as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        for one in CHECKS:
            asyncio.run(one(Path(tempfile.mkdtemp(dir=cache))))
            print(one.__name__, file=sys.stdout)
