"""What docker/ must keep in step with the source. benchmarks/deployment/ runs it for real."""

import json
import re
import tomllib

import pytest
import typer
from ruamel.yaml import YAML
from support import ROOT

from headrace.cli.commands import app
from headrace.experiment.config import replay_config
from headrace.experiment.sources import read_source

DOCKER = ROOT / "docker"
COMMANDS = typer.main.get_command(app).commands
TORCHRUN_SHUTDOWN_SECONDS = 30


def load(path):
    text = (DOCKER / path).read_text().replace("!reset ", "")
    return list(YAML(typ="safe", pure=True).load_all(text))


def pod(role):
    (found,) = (each for each in load(f"kubernetes/base/{role}.yaml") if "template" in each["spec"])
    return found["spec"]["template"]["spec"]


def service(role):
    return load("compose.yaml")[0]["services"][role]


@pytest.mark.parametrize("role", ["replay", "actor", "learner"])
def test_every_flag_and_variable_is_one_that_the_command_has(role):
    (container,) = pod(role)["containers"]
    shared = [change["value"] for change in load("kubernetes/base/every-role.yaml")[0]]
    words = container["args"] + service(role)["command"]
    words += [each["name"] for each in container["env"]]
    words += re.findall(r"HEADRACE_\w+", json.dumps(shared))
    for file in DOCKER.glob("compose*.yaml"):
        words += load(file)[0]["services"].get(role, {}).get("environment", {})
    used = {word.split("=")[0] for word in words if word.startswith(("--", "HEADRACE_"))}
    known = {name for each in COMMANDS[role].params for name in (*each.opts, each.envvar)}
    assert container["args"][0] == service(role)["command"][0] == role
    assert used - known == set()


def test_a_shard_has_the_memory_that_its_budget_needs():
    tables = replay_config(read_source(str(DOCKER / "inputs/experiment.yaml"))).all_tables
    # The rule of docs/deployment.md, for 256 connections and weights of 50 MB.
    needed = 110e6 + 1.1 * sum(each.max_bytes for each in tables.values()) + 256 * 0.75e6 + 4 * 50e6
    resources = pod("replay")["containers"][0]["resources"]
    assert resources["requests"] == resources["limits"]
    limit = resources["limits"]["memory"]
    assert needed <= int(limit.removesuffix("Mi")) * 2**20 <= 2 * needed
    in_compose = service("replay")["deploy"]["resources"]["limits"]["memory"]
    assert in_compose == f"${{REPLAY_MEMORY:-{limit.removesuffix('i')}}}"


def test_the_learner_is_not_killed_before_torchrun_has_let_its_ranks_save():
    assert pod("learner")["terminationGracePeriodSeconds"] > TORCHRUN_SHUTDOWN_SECONDS
    grace = service("learner")["stop_grace_period"]
    assert int(grace.removesuffix("s")) > TORCHRUN_SHUTDOWN_SECONDS


def test_actors_never_get_the_learners_token():
    assert service("actor")["environment"]["HEADRACE_TOKEN"].startswith("${HEADRACE_ACTOR_TOKEN")
    (container,) = pod("actor")["containers"]
    keys = [each["valueFrom"]["secretKeyRef"] for each in container["env"] if "valueFrom" in each]
    assert [each["key"] for each in keys] == ["HEADRACE_ACTOR_TOKEN"]
    assert "envFrom" not in container


def test_the_build_context_holds_every_package():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"][
        "packages"
    ]
    let_in = {line.partition("/")[0] for line in (ROOT / ".dockerignore").read_text().split("\n")}
    assert {f"!{package.split('.')[1]}" for package in packages} - let_in == set()


@pytest.mark.parametrize("file", ["rules.yaml", "grafana/dashboard.json"])
def test_queries_name_only_documented_metrics(file):
    documented = set(re.findall(r"`(headrace_\w+)`", (ROOT / "docs/monitoring.md").read_text()))
    named = set(re.findall(r"headrace_\w+", (DOCKER / "monitoring" / file).read_text()))
    assert named
    assert named - documented == set()
