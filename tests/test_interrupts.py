"""Starts that are cut short: by a check, or by Ctrl+C, which a terminal sends to every process."""

import os
import signal
import subprocess

import psutil
import pytest

from tests.harness import TURNLEDGER, clean_environment, eventually, run_cli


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


def test_a_start_that_is_refused_ends_quietly_with_its_web_processes(new_site):
    site = new_site()
    wrong = site.environment | {"TURNLEDGER_INGEST_URL": site.owner_url}

    # This returns only when no child is left to hold the output open.
    ran = run_cli(wrong, "serve", "--port", "0", "--workers", "2")

    assert (ran.returncode, ran.stdout) == (1, "")
    [said] = ran.stderr.splitlines()
    assert "TURNLEDGER_INGEST_URL must connect as" in said
