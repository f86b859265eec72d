"""Runs beside one shard, and prints its ledger ten times a second until it is stopped."""

import contextlib
import json
import os
import time

from headrace.client import Client, DeadlineError, Tls

tls, token = Tls(os.environ["HEADRACE_TLS_CA"]), os.environ["HEADRACE_TOKEN"]
with Client(os.environ["HEADRACE_REPLAY"], token=token, tls=tls) as client:
    while True:
        with contextlib.suppress(DeadlineError):
            asked, table = time.monotonic(), client.stats(timeout=1)["default"]
            producers = {name: account.accepted for name, account in table.producers.items()}
            print(json.dumps(vars(table) | {"time": asked, "producers": producers}), flush=True)
        time.sleep(0.1)
