"""The manual's files for systemd and launchd. Their commands run with no terminal and a bare environment."""

import configparser
import os
import plistlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
from serving import Clients

MANUAL = (Path(__file__).parents[2] / "docs/serving.md").read_text(encoding="utf-8")


def command_of(language):
    text = re.search(f"```{language}\n(.*?)```", MANUAL, re.DOTALL)[1]
    if language == "xml":
        return plistlib.loads(text.encode())["ProgramArguments"]
    (unit := configparser.ConfigParser(interpolation=None)).read_string(text)
    return unit["Service"]["ExecStart"].split()


@pytest.mark.skipif(os.name != "posix", reason="needs SIGTERM")
@pytest.mark.parametrize("language", ["ini", "xml"])
def test_it_starts_answers_and_stops_without_failure(language, tmp_path):
    arguments = [each.replace("11434", "0") for each in command_of(language)[1:]]
    environment = {"HOME": str(tmp_path), "OLLAMA_MODELS": str(tmp_path)}
    streams = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "bitmill", *arguments], env=environment, cwd="/", **streams) as server:
        try:
            assert Clients(re.search(r"http://[\d.:]+", server.stderr.readline())[0]).ollama.list().models == []
        finally:
            server.terminate()
        assert server.wait(30) == 0
