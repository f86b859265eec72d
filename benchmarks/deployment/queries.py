"""Puts every query of the dashboard to a real Prometheus that scrapes a live run."""

import json
import urllib.parse
from collections import Counter

from checks import ROOT, check
from hosts import wait_until


def check_queries(get, namespace, roles):
    """`get` fetches a path from Prometheus. `roles` counts the processes that it should scrape."""

    def ask(query):
        query = query.replace("$namespace", namespace).replace("$__rate_interval", "2m")
        answer = get(f"/api/v1/query?query={urllib.parse.quote(query)}")
        return json.loads(answer)["data"]["result"] if answer else []

    def scraped():
        return Counter(each["metric"]["role"] for each in ask("up == 1"))

    wait_until(lambda: scraped() == roles, "every role to be scraped", 900, pause=3)
    print(f"ok    Prometheus finds and scrapes {roles}", flush=True)
    panels = json.loads((ROOT / "docker/monitoring/grafana/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    wanted = [query for query in queries if "_gpu_" not in query]
    wanted = [query for query in wanted if "inference" in roles or "_inference_" not in query]
    for query in (*wanted, "headrace:actors_wanted"):
        wait_until(lambda query=query: ask(query), query, 600, pause=3)
    claim = f"{len(wanted)} of {len(queries)} dashboard queries, and the autoscaler's, have data"
    check(not (alerts := ask('ALERTS{alertstate="firing"}')), f"{claim}; no alert fires", alerts)
