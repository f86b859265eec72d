"""Puts every dashboard and alert query to a real Prometheus that scrapes a live compose stack."""

import json
import re
import shutil
import subprocess
import time
import urllib.parse

from checks import check, load_yaml
from hosts import wait_until


def dashboard_queries(monitoring):
    panels = json.loads((monitoring / "grafana/dashboard.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel["targets"]]


def rule_queries(monitoring):
    (rules,) = load_yaml((monitoring / "rules.yaml").read_text())
    return [rule["expr"] for group in rules["groups"] for rule in group["rules"]]


def metrics_in(query):
    """What is left of the words without labels, ranges, functions and operators."""
    bare = re.sub(r"\{.*?\}|\[.*?\]|\bby \(.*?\)|\w+\(", " ", query)
    words = set(re.findall(r"\b[a-z][\w:]*", bare))
    return words - {"sum", "max", "avg", "count", "or", "and", "unless"}


def check_queries(stack, monitoring):
    host = stack.lan.add("prometheus")
    # Discovery asks a DNS server, and never reads /etc/hosts.
    names = ["--no-resolv", "--no-hosts", f"--addn-hosts={stack.names}", "--local=//"]
    host.start("dnsmasq", "--no-daemon", "--conf-file=", *names, stderr=subprocess.DEVNULL)
    program = [
        "/opt/prometheus",
        "--config.file=/config/prometheus.yaml",
        "--storage.tsdb.path=/tmp",
    ]
    mounts = {"/opt/prometheus": shutil.which("prometheus"), "/config": monitoring}
    stack.helper(stack.named("replay")[0], program, host, read_only=mounts, env={})

    def ask(query):
        query = query.replace("$namespace", "compose").replace("$__rate_interval", "1m")
        answer = host.get(host.address, 9090, f"/api/v1/query?query={urllib.parse.quote(query)}")
        return json.loads(answer)["data"]["result"] if answer else []

    wait_until(
        lambda: len(ask("up == 1")) == len(stack.hosts), "every container to be scraped", 300
    )
    pages = "".join(host.get(each.address, 9400, "/metrics") for each in stack.hosts.values())
    dashboard, rules = dashboard_queries(monitoring), rule_queries(monitoring)
    named = set().union(*map(metrics_in, dashboard + rules))
    unknown = named - set(re.findall(r"^# TYPE (\S+)", pages, re.MULTILINE))
    claim = f"{len(dashboard)} dashboard queries and {len(rules)} rules name {len(named)} metrics"
    check(not unknown, f"{claim}, all exported", unknown)
    wanted = [query for query in dashboard if "_gpu_" not in query] + ["headrace:actors_wanted"]
    for query in wanted:
        wait_until(lambda query=query: ask(query) or time.sleep(1), query)
    print(
        f"ok    {len(wanted) - 1} dashboard queries (not the GPU's) and the autoscaler's have data"
    )
    check(not (alerts := ask('ALERTS{alertstate="firing"}')), "no alert fires", alerts)
