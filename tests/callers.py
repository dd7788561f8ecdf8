"""Callers of a running site: an app with a key, and a browser without scripts."""

import re
import threading

import requests

PASSWORD = "correct horse battery"


class Api:
    """The HTTP API with one key. Each thread keeps its own connection."""

    def __init__(self, url, key):
        self.url, self.key = url, key
        self._local = threading.local()

    def request(self, method, path, body=None, headers=None, **options):
        if not hasattr(self._local, "session"):
            self._local.session = requests.Session()
            self._local.session.trust_env = False
        headers = {"Authorization": f"Bearer {self.key}"} | (headers or {})
        return self._local.session.request(
            method, self.url + path, json=body, headers=headers, **{"timeout": 60} | options
        )

    def post(self, path, body=None, **options):
        return self.request("POST", path, body, **options)

    def get(self, path, **params):
        return self.request("GET", path, params=params)

    def all(self, path, **params):
        """Every item of a list, across its pages."""
        items = []
        while True:
            page = self.get(path, **params).json()
            items += page["data"]
            if page["next"] is None:
                return items
            params["cursor"] = page["next"]


class Browser(requests.Session):
    """Pages without a real browser: cookies, and the CSRF token on every form."""

    def __init__(self, url):
        super().__init__()
        self.url, self.trust_env = url, False

    def request(self, method, path, **options):
        return super().request(
            method, path if "://" in path else self.url + path, timeout=60, **options
        )

    def token(self):
        return re.search(r'name="csrf_token" value="([^"]+)"', self.get("/forgot").text)[1]

    def submit(self, path, follow=True, **fields):
        return self.post(path, data={"csrf_token": self.token()} | fields, allow_redirects=follow)

    def sign_in(self, email, password=PASSWORD):
        return self.submit("/login", email=email, password=password)
