"""A real OpenID provider on loopback: oidc-provider-mock, which `./run test` installs apart."""

import subprocess
import sys
from pathlib import Path

import requests

from tests.harness import eventually, free_port, unique

PROGRAM = Path(sys.prefix) / "oidc-provider/bin/oidc-provider-mock"


class Provider:
    """Its ID tokens carry a person's claims as given, so a claim such as `aud` can be wrong."""

    def __init__(self):
        port, self._http = free_port(), requests.Session()
        self.url, self._http.trust_env = f"http://127.0.0.1:{port}", False
        self.settings = {
            "oidc_issuer": self.url,
            "oidc_client_id": "turnledger",
            "oidc_client_secret": "client-secret",
        }
        self._process = subprocess.Popen([PROGRAM, "--host", "127.0.0.1", "--port", str(port)])
        try:
            eventually(self._is_ready, 120)
        except BaseException:
            self.stop()
            raise

    def _is_ready(self):
        assert self._process.poll() is None
        try:
            return self._http.get(f"{self.url}/jwks", timeout=60).ok
        except requests.ConnectionError:
            return False

    def person(self, email, subject=None, **claims):
        """Returns the subject. A claim of None is left out."""
        subject = subject or unique("subject")
        claims = {"email": email, "email_verified": True} | claims
        given = {name: value for name, value in claims.items() if value is not None}
        assert self._http.put(f"{self.url}/users/{subject}", json=given, timeout=60).ok
        return subject

    def stop(self):
        self._process.kill()
        self._process.wait()
