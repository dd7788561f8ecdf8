"""Running `correct` and `move-in`, whole or killed part-way."""

import subprocess
import sys

from engine.audit.reconcile import reconcile
from engine.core.periods import utcnow

REASON = "Our app counted <each> token twice."
ALWAYS = "--from", "2025-01-01", "--to", "2099-01-01"

_KILLED = """
import os, sys, stripe

call, when, program, arguments = int(sys.argv[1]), sys.argv[2], sys.argv[3], sys.argv[4:]
real, counted = stripe.RequestsClient.request, []

def request(client, method, url, *rest):
    counts = method == "post" or when.endswith("any call")
    counted.extend([url] * counts)
    fatal = counts and len(counted) == call
    if fatal and when == "before":
        os.kill(os.getpid(), 9)
    reply = real(client, method, url, *rest)
    if fatal:
        os.kill(os.getpid(), 9)
    return reply

stripe.RequestsClient.request = request
exec(program)
"""
COMMAND = "from portal.cli import main; main(arguments)"


def correction(*options, name="doubled"):
    days = () if "--from" in options else ALWAYS
    return "correct", "--name", name, "--reason", REASON, *days, *options


def correct(site, *options, name="doubled", status=0):
    ran = site.cli(*correction(*options, name=name))
    assert ran.returncode == status, ran.stdout + ran.stderr
    return ran.stdout + ran.stderr


def killed(site, call, when, *command, program=COMMAND):
    """Whether the command got as far as that write, or call, to Stripe, and so was killed."""
    arguments = [sys.executable, "-c", _KILLED, str(call), when, program, *map(str, command)]
    ran = subprocess.run(arguments, env=site.environment, capture_output=True, text=True)
    assert ran.returncode in (0, -9), ran.stderr
    return ran.returncode == -9


def is_sound(site):
    site.roll_up()
    return site.faults() + [str(d) for d in reconcile(site.stripe_account, utcnow()).drifts] == []
