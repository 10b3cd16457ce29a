"""Tests that the documentation's examples run as written, and that its link targets exist.

A page runs from top to bottom, in an empty directory, against a real service whose address replaces `localhost:8000`.

python   Runs. The page's blocks share one namespace.
pycon    Runs as a doctest, in that namespace.
console  Each `$ command` runs in bash. Any lines under it are its output, ignoring spaces; `...` matches anything.
sh       Is for installing, serving and other machines, so does not run. Its `tilewire` commands must parse.
json     Must parse.
"""

import doctest
import json
import os
import re
import shlex
import subprocess
import sys
from itertools import takewhile
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import tilewire
from tests.amd.conftest import require_installed
from tests.docs.pages import PAGES, ROOT, list_anchors, list_code_blocks, list_links
from tests.service.harness import Service
from tilewire.cli import main

RELEASE_COMMIT = "4787f0d"
RELEASED_PAGES = ["README.md"] + [
    f"docs/{name}.md" for name in ("attention", "client", "http", "inference-protocol", "reduce", "state", "tensors")
]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture(scope="module")
def service():
    with Service() as running:
        yield running


@pytest.fixture
def address(service, monkeypatch, tmp_path):
    """The service's address, after deleting what other pages left in its default space."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    constructor = tilewire.Client.__init__
    monkeypatch.setattr(constructor, "__defaults__", (service.url, *constructor.__defaults__[1:]))
    for kind in "tensors", "caches":
        for resource in service.http.get(f"/v1/{kind}").json()[kind]:
            service.http.delete(f"/v1/{kind}/{resource['name']}")
    return f"127.0.0.1:{service.port}"


@each_page
def test_examples_run(page, address):
    run_examples(page, address)


@pytest.mark.parametrize("name", RELEASED_PAGES)
def test_the_examples_of_the_last_release_still_run(name, address, tmp_path):
    result = subprocess.run(["git", "-C", ROOT, "show", f"{RELEASE_COMMIT}:{name}"], capture_output=True)
    require_installed(not result.returncode, f"git, and a clone that has commit {RELEASE_COMMIT}")
    (page := tmp_path / "released.md").write_bytes(result.stdout)
    run_examples(page, address)


def run_examples(page, address):
    namespace = {"__name__": "__main__"}
    for language, source, line in list_code_blocks(page):
        text = re.sub(r"(localhost|127\.0\.0\.1):8000", address, source)
        match language:
            case "python":
                exec(compile("\n" * line + text, page, "exec"), namespace)
            case "pycon":
                test = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), line)
                test.globs = namespace
                runner = doctest.DocTestRunner(
                    verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
                )
                assert not runner.run(test, clear_globs=False).failed
            case "console":
                for session in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                    run_command(*split_command(session))
            case "sh":
                for arguments in re.findall(r"^(?:\w+=\S+ )*tilewire (.*)", text.replace("\\\n", ""), re.MULTILINE):
                    name, *flags = split_arguments(arguments)
                    command = main.commands[name]
                    command.make_parser(main.context_class(command)).parse_args(flags)
            case "json":
                json.loads(text)


@each_page
def test_link_targets_exist(page):
    for link in map(urlsplit, list_links(page)):
        target = page.parent / link.path if link.path else page
        if not link.scheme:
            assert target.exists(), link.geturl()
            assert not link.fragment or link.fragment in list_anchors(target), link.geturl()


def split_arguments(line):
    """Return the shell words of `line`, up to a pipe, a redirection or a comment."""
    words = shlex.shlex(line, posix=True, punctuation_chars=True)
    words.whitespace_split = True
    return takewhile(lambda word: word.strip(words.punctuation_chars), words)


def split_command(session):
    """Split `session` into a complete bash command and its expected output."""
    command, *rest = session.splitlines(keepends=True)
    while command.endswith("\\\n") or subprocess.run(["bash", "-nc", command], capture_output=True).stderr:
        command += rest.pop(0)
    return command, "".join(rest)


def run_command(command, expected_output):
    result = subprocess.run(["bash", "-eo", "pipefail", "-c", command], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, f"$ {command}{result.stdout}{result.stderr}"
    # Without --fail, curl exits with 0 on an error response.
    pattern = (
        ".*".join(map(re.escape, "".join(expected_output.split()).split("...")))
        if expected_output.strip()
        else '(?!{"error").*'
    )
    assert re.fullmatch(pattern, "".join(result.stdout.split())), f"$ {command}{result.stdout}"
