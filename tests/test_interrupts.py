"""Ctrl+C, as a terminal sends it: to every process of the group."""

import os
import signal
import subprocess

import psutil
import pytest

from tests.harness import TURNLEDGER, clean_environment, eventually


def has_children(process, count):
    return sum("spawn_main" in " ".join(c.cmdline()) for c in process.children()) >= count


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["the database is made", "its children start"])
def test_the_first_start_ends_quietly_and_the_next_one_works(moment, tmp_path):
    home = tmp_path / "home"

    def start():
        return psutil.Popen(
            [TURNLEDGER, "serve", "--port", "0", "--workers", "1"],
            env=clean_environment(TURNLEDGER_HOME=str(home)),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )

    def interrupt(process):
        os.killpg(process.pid, signal.SIGINT)
        return process.communicate(timeout=60)[0]

    first = start()
    assert "Setting up a sandbox" in first.stdout.readline()
    if moment == "its children start":
        eventually(lambda: has_children(first, 2), 120)
    assert "Traceback" not in interrupt(first)

    second = start()
    assert any("(sandbox) is at" in line for line in second.stdout)
    assert ("Traceback" in interrupt(second), second.returncode) == (False, 0)
    assert not list(home.rglob("postmaster.pid"))
