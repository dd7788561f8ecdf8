import pytest


@pytest.fixture(autouse=True)
def litellm_stays_offline(monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
