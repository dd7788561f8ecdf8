"""What the example apps share: their command line, their mock provider and their one tool."""

import argparse
import os
import sys
import uuid
from collections.abc import Callable

from mock_provider import OFFLINE, MockProvider

from turnledger_client import Refused, Turnledger, TurnledgerError

QUESTION = "What is the weather in Paris?"

# The libraries read these when they are imported, so an app imports this module first.
os.environ.update(OFFLINE)


def weather(city: str) -> str:
    """Say what the weather is like in a city."""
    return f"Sunny in {city}."


def main(run_agent: Callable[[Turnledger, str], object]) -> None:
    """Call `run_agent(ledger, provider_url)` at the expense of the tenant on the command line."""
    parser = argparse.ArgumentParser(epilog="Reads TURNLEDGER_URL and TURNLEDGER_API_KEY.")
    parser.add_argument("tenant")
    tenant = parser.parse_args().tenant
    try:
        ledger = Turnledger()
        paying = ledger.paying(tenant, run_id=uuid.uuid4().hex[:8])
    except ValueError as error:
        parser.error(str(error))
    try:
        with MockProvider() as provider, ledger, paying as run:
            print(run_agent(ledger, provider.url))
    except Refused as refusal:
        sys.exit(f"Refused: {refusal.detail}")
    except TurnledgerError as error:
        sys.exit(f"Failed: {error}")
    print(f"Charged {tenant} {run.charged} for the calls tagged run:{run.id}")
