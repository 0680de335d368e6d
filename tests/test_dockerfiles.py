"""Dockerfiles under real bubblewrap."""

import asyncio
import re
import sys

import pytest

from burnish import InputError, open_sandbox
from burnish.envs.sandboxes.bubblewrap import building

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")


@pytest.fixture
def built(tmp_path):
    def output_of(dockerfile, command="true", files=None, **settings):
        for name, text in ({"Dockerfile": dockerfile} | (files or {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text.encode())

        async def main():
            async with open_sandbox(image=tmp_path, **settings) as box:
                return (await box.run(command)).output

        return asyncio.run(main())

    return output_of


def test_arg_env_and_workdir(built):
    dockerfile = r"""
        ARG BASE=debian
        ARG KEPT=above HIDDEN=above
        from --platform=linux/amd64 ${BASE}:stable AS only
        ARG KEPT
        ARG PLACE="/srv/my app"
        ENV A=1 B="two $A words" \
            # a comment within
            C=${UNSET:-xy} D='$A' E=a\ b
        ENV F=$A${A:+!}\$ PATH=/opt/bin:$PATH
        ENV OLD style of   value
        WORKDIR $PLACE
        WORKDIR sub
        RUN echo "$KEPT,$HIDDEN,$A" > made
        LABEL a=b
        EXPOSE 80
        USER root
        CMD ["sleep", "infinity"]
    """
    shown = built(dockerfile, 'pwd; cat made; echo "$B|$C|$D|$E|$F|$OLD|$PLACE|${PATH%%:*}"')
    assert shown.splitlines() == [
        "/srv/my app/sub",
        "above,,1",
        "two  words|xy|$A|a b|1!$|style of value||/opt/bin",
    ]


def test_copy(built):
    dockerfile = """FROM debian
WORKDIR /app
COPY a.txt renamed.txt
COPY a.txt /tmp
COPY *.txt globbed/
COPY data contents
COPY ["with space.md", "../a.txt", "listed/"]
ADD --chmod=755 --chown=root:root tool /usr/local/bin/
COPY . all
"""
    files = dict.fromkeys(["a.txt", "b.txt", "with space.md", "data/c", "data/d.key"], "text")
    files |= {
        "data/keep.key": "",
        "tool": "echo ran",
        ".dockerignore": "**/*.key\n!data/keep.key\nb*",
    }
    command = "tool; ls /tmp; find . -type f | sort; touch /usr/local/bin/new"
    *listed, refused = built(dockerfile, command, files).splitlines()
    everything = [".dockerignore", "Dockerfile", "a.txt", "data/c", "data/keep.key", "tool"]
    assert listed == [
        *("ran", "a.txt"),
        *(f"./all/{name}" for name in [*everything, "with space.md"]),
        *("./contents/c", "./contents/keep.key", "./globbed/a.txt"),
        *("./listed/a.txt", "./listed/with space.md", "./renamed.txt"),
    ]
    assert "Read-only" in refused


def test_run_in_all_its_forms(built):
    dockerfile = """FROM debian
ENV WHO=you
RUN ["touch", "/a $WHO"]
SHELL ["/bin/bash", "-c"]
RUN --mount=type=cache,target=/root/.cache echo {1..2} "<<NOT" $((4 <<unset)) >/b
RUN <<END
# kept
echo $WHO >/c
END
RUN cat << 'END' >/d && echo after >>/d
$WHO
END
RUN <<END
#!/bin/sh
echo script >/e
END
COPY <<END /f
hello $WHO
END
""".replace("\n", "\r\n")
    shown = built(dockerfile, "ls /a*; cat /b /c /d /e /f")
    assert shown == "/a $WHO\n1 2 <<NOT 4\nyou\n$WHO\nafter\nscript\nhello you\n"


def test_what_official_images_make_usual(built, tmp_path):
    dockerfile = """FROM debian
WORKDIR /usr/src/app
COPY locked .
RUN tar -cf t --owner=1234 locked && mkdir out && tar -xf t -C out && apt-get purge -y gcc
ENTRYPOINT []
"""
    (tmp_path / "locked").touch()
    for mode in (0o444, 0o400):
        (tmp_path / "locked").chmod(mode)
        assert built(dockerfile, "touch new && stat -c %a locked") == f"{mode:o}\n"


def test_an_image_is_built_once_and_again_when_a_file_changes(built):
    dockerfile, command = "FROM debian\nRUN date +%N >/built\n", "cat /built"
    first = built(dockerfile, command, {"file": "1"})
    assert built(dockerfile, command, {"file": "1"}) == first
    assert built(dockerfile, command, {"file": "2"}) != first


def test_packages_that_the_host_has_count_as_installed(built):
    install = (
        "apt-get update && DEBIAN_FRONTEND=noninteractive apt-get -o A=b install -y \\\n"
        " --no-install-recommends coreutils sed tar=1.0 && rm -rf /var/lib/apt/lists/* && touch /ok"
    )
    assert built(f"FROM ubuntu:24.04\nRUN {install}\n", "ls /ok") == "/ok\n"


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("RUN apt-get install -y sed no-such-package", "the host lacks: no-such-package"),
        ("RUN pip install no-such-package", "`RUN pip install no-such-package` failed"),
        ("RUN echo why; exit 3", "why"),
        ("RUN touch /usr/bin/new", "Read-only"),
        ("RUN tail /dev/zero", "ran out of memory"),
        ("FROM debian", "a second FROM"),
        ("COPY --from=other a b", "COPY --from"),
        ("COPY --chown=me Dockerfile b", "COPY --chown"),
        ("COPY missing /b", "finds no 'missing'"),
        ("COPY outside /b", "finds no 'outside'"),
        ("ADD data.tar.gz /", "ADD of data.tar.gz"),
        ("RUN --network=host true", "RUN --network"),
        ("RUN --mount=type=secret,id=a true", "RUN --mount=type=secret"),
        ("USER me", "USER me"),
        ('ENTRYPOINT ["a"]', "ENTRYPOINT"),
        ("HEALTHCHECK CMD true", "HEALTHCHECK"),
        ("ENV A=${B%x}", "the substitution ${B%x}"),
        ('ENV A="b', "a quote that is not closed"),
        ("ENV a.b=c", "'a.b' cannot be set"),
        ("RUN <<END", "<<END, which never ends"),
        ("WORKDIR", "nothing after it"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(built, tmp_path, line, complaint):
    (tmp_path / "outside").symlink_to(sys.executable)
    with pytest.raises(InputError, match=re.escape(complaint)) as refusal:
        built(f"FROM debian\n{line}\n", memory_mb=64)
    assert refusal.value.where.endswith("Dockerfile:2")


def test_the_tool_of_a_base_image_must_be_on_the_host(built, monkeypatch):
    monkeypatch.setitem(building._TOOLS, "rare", "no-such-tool")
    with pytest.raises(InputError, match="FROM library/rare:1, since the host has no no-such-tool"):
        built("FROM library/rare:1\n")


@pytest.mark.parametrize("text", ["", "ARG A\nRUN true\n"])
def test_a_dockerfile_starts_with_from(built, text):
    with pytest.raises(InputError, match="does not start with FROM"):
        built(text)
