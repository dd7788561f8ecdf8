"""Stored secrets are encrypted under a key that is kept outside the database."""

import re
import zipfile
from dataclasses import replace

import pyotp
import pytest

from engine.errors import Misconfigured
from portal import settings
from portal.accounts.vault import Vault, deployment_secret
from portal.runtime import Runtime
from tests.callers import PASSWORD
from tests.harness import clean_environment, new_database, run_cli, turn

NEW_KEY = "a-new-key-" * 4


def plant(site):
    """One secret of each kind, made as a person would. Returns them readable."""
    operator, undecided = site.browser("operator"), site.browser("support")
    totp, offered = (
        re.search(r'class="secret">(\w+)<', browser.get("/account").text)[1]
        for browser in (operator, undecided)
    )
    codes = operator.submit("/account/two-step", code=pyotp.TOTP(totp).now(), current=PASSWORD)
    hook = operator.submit("/staff/webhooks", url="http://127.0.0.1:9/hook")
    operator.submit("/staff/people/invitations", email="new@example.com", role="support")
    site.browser().submit("/forgot", email=undecided.email)
    mail = operator.get("/mailbox").text
    with site.staff() as tx:
        cookie = site.runtime.vault.decrypt(deployment_secret(tx))
    site.operator, site.recovery_code = operator, re.search(r"(\w{4}-){4}\w{4}", codes.text)[0]
    return {
        "totp": totp,
        "offered": offered,
        "webhook": re.search(r"whsec_([\w+/]+)", hook.text)[1],
        "invitation": re.search(r"/invitation/([\w-]+)", mail)[1],
        "reset": re.search(r"/reset/([\w-]+)", mail)[1],
        "cookie": cookie,
    }


def backed_up(site, path):
    assert site.cli("backup", path).returncode == 0
    with zipfile.ZipFile(path) as archive:
        return "".join(archive.read(name).decode() for name in archive.namelist())


def stored(site):
    return [
        value
        for (value,) in site.sql(
            """SELECT secret FROM deployment UNION ALL SELECT secret FROM webhook_endpoints
               UNION ALL SELECT totp_secret FROM users UNION ALL SELECT offered_secret FROM sessions
               UNION ALL SELECT body FROM outbox"""
        )
        if value
    ]


def signs_in_with(site, code):
    browser = site.browser()
    browser.sign_in(site.operator.email)
    return browser.submit("/login/code", code=code).url.endswith("/staff/")


def test_a_backup_holds_no_secret_and_restores_without_the_key(new_site, postgres, tmp_path):
    site = new_site().serve("--no-worker")
    tenant = site.tenant("5")
    site.billing.debit([turn(tenant)])
    secrets = plant(site) | {"key": site.runtime.vault.keys()[0]}

    dump = backed_up(site, tmp_path / "backup")

    assert site.operator.email in dump
    assert [kind for kind, secret in secrets.items() if secret in dump] == []

    site.server.stop()
    owner_url = new_database(postgres)
    bare = clean_environment(TURNLEDGER_HOME=str(tmp_path), TURNLEDGER_DATABASE_URL=owner_url)
    restored = run_cli(bare, "restore", tmp_path / "backup")
    assert (restored.returncode, "secrets reset" in restored.stderr) == (0, True)
    urls = dict(line.replace("'", "").split("=", 1) for line in restored.stdout.splitlines())
    site.environment, site.urls["owner"] = bare | urls, owner_url
    assert site.cli("verify").returncode == 0
    for command in ("serve", "worker"):
        refused = run_cli(site.environment, command)
        assert (refused.returncode, "TURNLEDGER_SECRET_KEY" in refused.stderr) == (1, True)
    assert "FIX  Secret key" in site.cli("doctor").stdout

    before = stored(site)
    assert site.operator.email in site.cli("secrets", "reset").stderr
    assert stored(site) == before
    assert site.cli("secrets", "reset", "--apply").returncode == 0
    site.serve("--no-worker")

    assert site.api.get(f"/v1/tenants/{tenant.id}/wallet").json()["balance"].startswith("4.9")
    assert site.browser().sign_in(site.operator.email).url.endswith("/login/code")
    assert signs_in_with(site, site.recovery_code)
    assert site.sql("SELECT count(*) FROM webhook_endpoints") == [(0,)]


def test_after_a_rotation_only_the_new_key_opens_anything(new_site, tmp_path):
    site = new_site().serve("--no-worker")
    secrets, [old_key] = plant(site), site.runtime.vault.keys()
    assert "Nothing changed" in site.cli("secrets", "rotate").stdout
    readable = sorted(map(site.runtime.vault.decrypt, stored(site)))
    # The running server finds the new key in the file, as that of a private cluster does.
    site.runtime.vault.keep(NEW_KEY)
    site.environment["TURNLEDGER_SECRET_KEY"] = f"{NEW_KEY}, {old_key}"

    assert "under the new key: 6." in site.cli("secrets", "rotate").stdout

    totp = pyotp.TOTP(secrets["totp"])
    [(step,)] = site.sql("SELECT max(totp_step) FROM users")
    assert signs_in_with(site, totp.generate_otp(step + 1))
    assert site.operator.submit("/staff/webhooks", url="http://127.0.0.1:9/later").ok
    new, old = (Vault(settings.Settings(tmp_path, secret_keys=(k,))) for k in (NEW_KEY, old_key))
    assert set(readable) < set(map(new.decrypt, stored(site)))
    for secret in stored(site):
        with pytest.raises(Misconfigured, match="in neither"):
            old.decrypt(secret)


def test_migrate_makes_a_key_and_encrypts_what_was_stored_readable(new_site, tmp_path):
    site = new_site()
    site.user("operator")
    site.sql("UPDATE deployment SET secret = 'the-cookie-secret'")
    site.sql("UPDATE users SET totp_secret = 'PLAINBASE32'")
    site.environment |= {"TURNLEDGER_SECRET_KEY": "", "TURNLEDGER_HOME": str(tmp_path / "home")}
    runtime = Runtime(settings.load(site.environment))
    with pytest.raises(Misconfigured, match="turnledger migrate"):
        runtime.check_secret_key()

    printed = site.cli("migrate").stdout

    key = runtime.vault.file.read_text().strip()
    assert f"TURNLEDGER_SECRET_KEY={key}\n" in printed
    assert runtime.vault.file.stat().st_mode & 0o77 == 0
    assert not re.search("the-cookie-secret|PLAINBASE32", backed_up(site, tmp_path / "backup"))
    assert sorted(map(runtime.vault.decrypt, stored(site))) == ["PLAINBASE32", "the-cookie-secret"]
    runtime.close()

    # Another node runs it too, and must not make a second key.
    site.environment["TURNLEDGER_HOME"] = str(tmp_path / "other")
    again = site.cli("migrate")
    assert (again.returncode, "will not start here" in again.stderr) == (0, True)
    assert not (tmp_path / "other").exists()


@pytest.mark.slow
def test_a_private_cluster_makes_and_rotates_its_key_with_no_other_step(tmp_path):
    private = clean_environment(TURNLEDGER_HOME=str(tmp_path))
    assert run_cli(private, "init", "--payments", "sandbox").stdout == ""
    [first] = (tmp_path / "secret.key").read_text().split()

    assert run_cli(private, "secrets", "rotate").returncode == 0

    newest, kept = (tmp_path / "secret.key").read_text().split()
    (tmp_path / "secret.key").write_text(newest)
    assert (kept, "ok   Secret key" in run_cli(private, "doctor").stdout) == (first, True)


def test_a_short_key_is_refused(site):
    with pytest.raises(Misconfigured, match="at least 32"):
        Vault(replace(site.runtime.settings, secret_keys=("hunter2",))).keys()
