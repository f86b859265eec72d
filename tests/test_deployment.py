"""What docker/ must keep in step with the source. benchmarks/deployment/ runs it for real."""

import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
import typer
from ruamel.yaml import YAML
from support import ROOT

from headrace.cli.commands import app
from headrace.core.errors import ConfigError
from headrace.core.protocol import read_token_files
from headrace.experiment.config import replay_config
from headrace.experiment.sources import read_source
from headrace.replay.access import Access

DOCKER = ROOT / "docker"
COMMANDS = typer.main.get_command(app).commands
TORCHRUN_SHUTDOWN_SECONDS = 30
needs_helm = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm")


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
    words = container["args"] + service(role)["command"]
    words += [each["name"] for each in container["env"]]
    for file in DOCKER.glob("compose*.yaml"):
        words += load(file)[0]["services"].get(role, {}).get("environment", {})
    used = {word.split("=")[0] for word in words if word.startswith(("--", "HEADRACE_"))}
    known = {name for each in COMMANDS[role].params for name in (*each.opts, each.envvar)}
    assert container["args"][0] == service(role)["command"][0] == role
    assert {word.removesuffix("_FILE") for word in used} - known == set()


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
    assert service("actor")["volumes"] == service("inference")["volumes"]
    assert service("actor")["volumes"] == ["actor-token:/tokens/actor:ro"]


def test_the_build_context_holds_every_package():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"][
        "packages"
    ]
    lines = (ROOT / ".dockerignore").read_text().split("\n")
    let_in = {path for line in lines if line.startswith("!") for path in ROOT.glob(line[1:])}
    for package in packages:
        for file in ROOT.joinpath(*package.split(".")[1:]).glob("*.py"):
            assert let_in & {file, *file.parents}


def test_a_service_with_a_gpu_has_an_image_of_its_own_and_the_learner_insists_on_it():
    services = load("compose.gpu.yaml")[0]["services"]
    assert len({each["image"] for each in services.values() if "cuda" in each["image"]}) == 4
    for name in ("check", "learner", "learner-2"):
        assert services[name]["environment"]["HEADRACE_SET"] == "learner.device=cuda"


@needs_helm
def test_kustomize_has_what_the_chart_renders(tmp_path):
    copy = shutil.copytree(DOCKER, tmp_path / "docker")
    subprocess.run([copy / "kubernetes/render.sh"], check=True)
    for path in (copy / "kubernetes").rglob("*.yaml"):
        assert load(path) == load(path.relative_to(copy)), "run docker/kubernetes/render.sh"


def render(*assignments):
    flags = [f"--set={each}" for each in assignments]
    done = subprocess.run(["helm", "template", DOCKER / "chart", *flags], capture_output=True)
    if done.returncode:
        raise ValueError(done.stderr.decode())
    found = YAML(typ="safe", pure=True).load_all(done.stdout)
    return {(each["kind"], each["metadata"]["name"].split("-")[0]): each for each in found if each}


@needs_helm
def test_the_chart_gives_gpus_and_central_inference_and_needs_no_volume_with_s3():
    experiment = ("experiment.env=CartPole-v1", "experiment.actor.inference=central")
    objects = render(*experiment, "learner.gpus=2", "learner.nodes=3", "run.out=s3://b/r")
    assert ("PersistentVolumeClaim", "runs") not in objects
    stored = YAML(typ="safe").load(objects["ConfigMap", "experiment"]["data"]["experiment.yaml"])
    assert stored == {"env": "CartPole-v1", "actor": {"inference": "central"}}
    learner = objects["Job", "learner"]["spec"]["template"]["spec"]
    for container in learner["initContainers"] + learner["containers"]:
        assert container["image"] == "headrace-cuda:dev"
        assert container["resources"]["limits"]["nvidia.com/gpu"] == 2
        assert {"name": "HEADRACE_SET", "value": "learner.device=cuda"} in container["env"]
    (actor,) = objects["Deployment", "actor"]["spec"]["template"]["spec"]["containers"]
    assert (actor["image"], actor["args"][1]) == (
        "headrace-actor:dev",
        "--inference=inference:50052",
    )
    assert ("Deployment", "inference") in objects
    again = render(*experiment, "learner.nodes=2")
    assert again["PersistentVolumeClaim", "runs"]["spec"]["accessModes"] == ["ReadWriteMany"]
    assert again["Secret", "tokens"] != objects["Secret", "tokens"]


@needs_helm
@pytest.mark.parametrize(
    ("assignments", "complaint"),
    [
        ([], "Say what to train"),
        (["experiment.env=x", "actor.replica=3"], "'replica' not allowed|replica is not allowed"),
        (["experiment.env=x", "run.out=/tmp/lost"], "run.out|run/out"),
    ],
)
def test_the_chart_refuses_a_mistake(assignments, complaint):
    with pytest.raises(ValueError, match=complaint):
        render(*assignments)


def test_generated_tokens_are_random_kept_and_read_from_their_files(tmp_path, monkeypatch):
    folders = [tmp_path / name for name in ("learner", "actor")]
    tokens = []
    for folder in folders * 2:
        folder.mkdir(exist_ok=True)
        subprocess.run([sys.executable, DOCKER / "make-tokens.py", folder], check=True)
        tokens.append((folder / "token").read_text())
    assert tokens[0] == tokens[2] != tokens[1] == tokens[3]
    for name, folder, value in zip(("TOKEN", "ACTOR_TOKEN"), folders, ("", "mine"), strict=True):
        monkeypatch.setenv(f"HEADRACE_{name}", value)
        monkeypatch.setenv(f"HEADRACE_{name}_FILE", str(folder / "token"))
    read_token_files()
    assert (os.environ["HEADRACE_TOKEN"], os.environ["HEADRACE_ACTOR_TOKEN"]) == (tokens[0], "mine")


@pytest.mark.parametrize("tokens", [("public-learner-token",), ("secret", "public-actor-token")])
def test_a_public_token_serves_only_on_loopback(tokens):
    Access(*tokens).check_host("127.0.0.1")
    with pytest.raises(ConfigError, match="That token is public"):
        Access(*tokens).check_host("0.0.0.0")


@pytest.mark.parametrize("file", ["rules.yaml", "grafana/dashboard.json"])
def test_queries_name_only_documented_metrics(file):
    documented = set(re.findall(r"`(headrace_\w+)`", (ROOT / "docs/monitoring.md").read_text()))
    named = set(re.findall(r"headrace_\w+", (DOCKER / "monitoring" / file).read_text()))
    assert named
    assert named - documented == set()
