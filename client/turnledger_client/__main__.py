"""`turnledger-spool`: shows what the server does not have yet, and sends it again."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

from turnledger_client.ledger import settings
from turnledger_client.sender import SpoolSender
from turnledger_client.spool import Spool, default_root
from turnledger_client.transport import Transport


def main() -> int:
    parser = argparse.ArgumentParser(
        "turnledger-spool",
        description="Prints the spool as JSON Lines. Reads TURNLEDGER_URL and TURNLEDGER_API_KEY.",
    )
    parser.add_argument("action", choices=["list", "retry"], help="retry sends it first")
    parser.add_argument("--spool-dir", type=Path, help="the app's spool_dir, if it sets one")
    parser.add_argument(
        "--other-keys", action="store_true", help="also retry what was written with other keys"
    )
    options = parser.parse_args()
    try:
        url, api_key = settings(None, None)
    except ValueError as error:
        parser.error(str(error))
    spool = Spool(options.spool_dir or default_root(), url, api_key)
    if options.action == "retry":
        spool.retry(other_keys=options.other_keys)
        SpoolSender(Transport(url, api_key, timeout_seconds=60, retries=0), spool).flush()
    entries = spool.entries()
    for entry in entries:
        print(json.dumps(asdict(entry), default=str))
    return int(options.action == "retry" and any(each.state != "in_flight" for each in entries))


if __name__ == "__main__":
    sys.exit(main())
