"""`burnish serve` as a process, and what it refuses before it loads anything."""

import os
import re
import signal
import socket
import subprocess

import openai
import pytest
from served import EXACT, PATIENCE, Server

import burnish


def test_the_command_prints_its_url_takes_a_key_and_ends_on_sigterm(project):
    key, settings = "a-key-from-the-environment", [f"--set={k}={v}" for k, v in EXACT.items()]
    with subprocess.Popen(
        project.command("serve", project.model, "--port", 0, *settings),
        env=os.environ | {"BURNISH_API_KEY": key},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/v1", process.stdout.readline())[0]
            server = Server(url, key, process.terminate)
            with server.client, server.http:
                assert server.chat(str(project.model), max_tokens=2).usage.completion_tokens == 2
                with pytest.raises(openai.AuthenticationError):
                    server.client.with_options(api_key="other").models.list()
                process.send_signal(signal.SIGTERM)  # with a connection still open
                assert (process.wait(PATIENCE), process.stdout.read()) == (0, "")
        finally:
            process.kill()


def test_another_address_than_loopback_needs_a_key(project):
    done = project.cli("serve", "job", "--host", "0.0.0.0", BURNISH_API_KEY="")
    assert done.returncode == 3
    assert "BURNISH_API_KEY" in done.stderr


@pytest.mark.parametrize(
    ("options", "cause", "status"),
    [
        ({"port": 70_000}, "no port", 3),
        ({"api_key": ""}, "key is empty", 3),
        ({"api_key": "ключ"}, "cannot carry", 3),
        ({"max_queue": 0}, "max_queue", 2),
        ({"adapters": ""}, "no name", 2),
        ({"adapters": __file__}, "is a file", 2),
        ({"max_context_tokens": 513}, "context is 512", 2),
    ],
)
def test_bad_settings_are_refused(project, options, cause, status):
    with pytest.raises(burnish.BurnishError, match=cause) as caught:
        burnish.serve(project.model, **{"port": 0} | options)
    assert caught.value.exit_status == status


def test_a_port_that_is_taken_is_named(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(burnish.BurnishError, match=f"port {port}: Address already in use"):
            burnish.serve(project.model, port=port)
