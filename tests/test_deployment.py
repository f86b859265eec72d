"""What docker/ must keep in step with the source. benchmarks/deployment/ runs it for real."""

import json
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
from headrace.core.settings import parse_yaml
from headrace.experiment.config import replay_config
from headrace.experiment.sources import read_source
from headrace.replay.access import Access

DOCKER = ROOT / "docker"
COMMANDS = typer.main.get_command(app).commands
LAST_UPLOAD_SECONDS = 120
"""A learner that is stopping tries its last upload for this long."""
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


def grace_periods(role):
    in_compose = int(service(role)["stop_grace_period"].removesuffix("s"))
    return in_compose, pod(role)["terminationGracePeriodSeconds"]


def test_the_learner_is_not_killed_before_torchrun_has_let_its_ranks_save(monkeypatch):
    launcher = pytest.importorskip("torch.distributed.launcher.api")
    if not hasattr(launcher.LaunchConfig, "shutdown_timeout"):
        pytest.skip("this torchrun always gives its ranks 30 s, unlike that of the images")
    (container,) = pod("learner")["containers"]
    in_pod = {each["name"]: each.get("value") for each in container["env"]}
    for variables, grace in zip(
        (service("learner")["environment"], in_pod), grace_periods("learner"), strict=True
    ):
        with monkeypatch.context() as patch:
            for name in filter(lambda name: name.startswith("TORCH"), variables):
                patch.setenv(name, variables[name])
            assert LAST_UPLOAD_SECONDS < launcher.LaunchConfig(1, 1, 1).shutdown_timeout < grace


def test_a_shard_has_minutes_for_its_last_snapshot():
    assert min(grace_periods("replay")) >= 120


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


def render(*assignments, values="", chart=DOCKER / "chart"):
    command = ["helm", "template", "run", chart, "--values=-"]
    command += [f"--set={each}" for each in assignments]
    done = subprocess.run(command, input=values, text=True, capture_output=True)
    if done.returncode:
        raise ValueError(done.stderr)
    found = YAML(typ="safe", pure=True).load_all(done.stdout)
    return {(each["kind"], each["metadata"]["name"].split("-")[0]): each for each in found if each}


@pytest.fixture
def upgrade(tmp_path):
    """This fixture renders a copy of the chart that finds given objects, as in a cluster."""
    chart = shutil.copytree(DOCKER / "chart", tmp_path / "chart")
    source = chart / "templates/_live.tpl"
    stand_in = 'get ((first .).Files.Get "live.json" | fromJson) (print (index . 2) "/" (last .))'
    text, count = re.subn(r"lookup .* }}", f"{stand_in} | default dict }}}}", source.read_text())
    assert count == 1
    source.write_text(text)
    (chart / "templates/notes.yaml").write_text(
        "{kind: Notes, metadata: {name: notes}, "
        'text: {{ include "headrace/templates/NOTES.txt" . | toJson }} }'
    )

    def render_over(live, *assignments, values="experiment: {env: x}"):
        named = {f"{each['kind']}/{each['metadata']['name']}": each for each in live}
        (chart / "live.json").write_text(json.dumps(named))
        return render(*assignments, values=values, chart=chart)

    return render_over


def stored_experiment(objects):
    return parse_yaml(objects["ConfigMap", "experiment"]["data"]["experiment.yaml"], "it")


@needs_helm
def test_the_chart_gives_gpus_and_central_inference_and_needs_no_volume_with_s3():
    experiment = ("experiment.env=CartPole-v1", "experiment.actor.inference=central")
    objects = render(*experiment, "learner.gpus=2", "learner.nodes=3", "run.out=s3://b/r")
    assert ("PersistentVolumeClaim", "runs") not in objects
    assert stored_experiment(objects) == {"env": "CartPole-v1", "actor": {"inference": "central"}}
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
        (["experiment.env=x", "learner.nodeSelector.gpu=true"], "nodeSelector"),
        (["experiment.env=x", "actor.env[0].name=A", "actor.env[0].value=1"], "env.0.value"),
    ],
)
def test_the_chart_refuses_a_mistake(assignments, complaint):
    with pytest.raises(ValueError, match=complaint):
        render(*assignments)


@needs_helm
@pytest.mark.parametrize("source", ["experiment.env=x", "experimentConfigMap=mine"])
def test_the_job_has_another_name_just_when_it_has_another_spec(source):
    def name(*assignments):
        job = render(source, *assignments)["Job", "learner"]
        (container,) = job["spec"]["template"]["spec"]["containers"]
        first_pod = f"{job['metadata']['name']}-0.learner"
        assert {"name": "PET_MASTER_ADDR", "value": first_pod} in container["env"]
        return job["metadata"]["name"]

    assert len({name(), name("image.tag=next"), name("learner.nodes=2")}) == 3
    assert name() == name("actor.replicas=9", "run.volume.size=20Gi")


@needs_helm
def test_a_config_map_of_ones_own_is_read_as_the_experiment(upgrade):
    def over(text):
        own = {"kind": "ConfigMap", "metadata": {"name": "mine"}, "data": {"experiment.yaml": text}}
        return upgrade([own], "experimentConfigMap=mine", values="")

    local, central = over("env: x"), over("{env: {args: {a: .inf}}, actor: {inference: central}}")
    assert local["Job", "learner"]["metadata"] != central["Job", "learner"]["metadata"]
    assert central.keys() - local.keys() >= {("Deployment", "inference")}


@needs_helm
def test_simulators_get_a_port_and_a_secret_that_allows_nothing_else(upgrade):
    def over(live, *assignments):
        values = json.dumps({"experiment": (ROOT / "examples/node/cartpole.yaml").read_text()})
        return upgrade(live, "serve.replicas=2", *assignments, values=values)

    objects = over([])
    assert objects["Secret", "simulators"]["data"].keys() == {"HEADRACE_SIMULATOR_TOKEN", "ca.pem"}
    (rule,) = objects["NetworkPolicy", "simulators"]["spec"]["ingress"]
    assert rule == {"from": [{"podSelector": {}}], "ports": [{"port": 50060}]}
    for role, secrets in (("actor", {"simulators", "tokens"}), ("serve", {"simulators"})):
        (container,) = objects["Deployment", role]["spec"]["template"]["spec"]["containers"]
        variables = {each["name"]: each for each in container["env"]}
        used = {*variables, *(word.split("=")[0] for word in container["args"] if word[0] == "-")}
        assert "HEADRACE_SIMULATOR_TLS_CERT" in used
        assert used <= {
            name for each in COMMANDS[role].params for name in (*each.opts, each.envvar)
        }
        sources = filter(None, (each.get("valueFrom") for each in variables.values()))
        assert {source["secretKeyRef"]["name"] for source in sources} == secrets
        assert objects["Service", role]["spec"]["ports"] == [{"name": "grpc", "port": 50060}]
    live = [objects["Secret", name] for name in ("simulators", "simulator")]
    for each in live:
        each["metadata"].setdefault("annotations", {})["meta.helm.sh/release-name"] = "run"
    assert over(live)["Secret", "simulators"]["data"] == live[0]["data"]
    renamed = over(live, "simulators.hostnames[0]=rl.example")["Secret", "simulators"]["data"]
    assert [renamed[key] == value for key, value in live[0]["data"].items()] == [True, False]
    assert ("Secret", "simulators") not in upgrade([])


@needs_helm
def test_the_inference_service_never_changes_its_address(upgrade):
    def over(live, replicas):
        assignments = ("experiment.actor.inference=central", f"inference.replicas={replicas}")
        return upgrade(live, *assignments)["Service", "inference"]

    headless = over([], 1)
    assert headless["spec"]["clusterIP"] == "None"
    assert over([], 2) == over([headless], 2) == headless
    released = headless | {"spec": {"clusterIP": "198.18.0.7"}}
    assert "clusterIP" not in over([released], 1)["spec"]


@needs_helm
def test_another_size_keeps_the_snapshots_and_says_that_it_has_not_taken_effect(upgrade):
    first = upgrade([])["StatefulSet", "replay"]
    (template,) = first["spec"]["volumeClaimTemplates"]
    claim = template | {"kind": "PersistentVolumeClaim", "metadata": {"name": "snapshots-replay-0"}}
    grown = upgrade([first, claim], "replay.snapshots.size=5Gi")
    assert grown["StatefulSet", "replay"] == first
    assert "size=5Gi has not taken effect" in grown["Notes", "notes"]["text"]
    assert "patch pvc snapshots-replay-0" in grown["Notes", "notes"]["text"]
    same = upgrade([first, claim], "replay.snapshots.size=2048Mi")
    assert "WARNING" not in same["Notes", "notes"]["text"]
    with pytest.raises(ValueError, match=r"replay\.snapshots\.storageClass .* cannot change"):
        upgrade([first, claim], "replay.snapshots.storageClass=fast")


@needs_helm
@pytest.mark.parametrize(
    ("assignment", "complaint"),
    [
        ("learner.nodes=2", "must be ReadWriteMany"),
        ("run.volume.storageClass=fast", "storageClass .* cannot change"),
        ("run.volume.size=10G", "cannot shrink"),
        ("run.volume.size=1Ti", "allowVolumeExpansion"),
    ],
)
def test_a_change_that_the_runs_volume_cannot_take_is_refused(upgrade, assignment, complaint):
    claim = upgrade([])["PersistentVolumeClaim", "runs"] | {"status": {"phase": "Bound"}}
    with pytest.raises(ValueError, match=complaint):
        upgrade([claim], assignment)


@needs_helm
@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (
            "env: {args: {N: 3}}",
            r"experiment\.env\.args has the key false.*YAML 1\.1.*Quote the key",
        ),
        ("curriculum: [{args: {on: 1}}]", r"experiment\.curriculum\[0\]\.args has the key true"),
        ("seed: 9007199254740993", r"experiment\.seed has become 9007199254740992.*--set-file"),
    ],
)
def test_the_chart_refuses_an_experiment_that_helm_has_misread(settings, complaint):
    with pytest.raises(ValueError, match=complaint):
        render(values=f"experiment: {{{settings}}}")


@needs_helm
def test_an_experiment_among_the_values_arrives_as_it_was_written(upgrade):
    text = """{steps: null, updates: 10000000, seed: 9007199254740991, target_return: 1e18,
        env: {args: {"N": 3, rate: 1e-4, least: 1e-9, mode: "off", slippery: false}}}"""
    objects = upgrade([], values=f"experiment: {text}")
    assert stored_experiment(objects) == parse_yaml(text, "it")
    assert type(stored_experiment(objects)["updates"]) is int
    assert "experiment.env.args.slippery: false" in objects["Notes", "notes"]["text"]
    as_file = "{seed: 9007199254740993, env: {args: {N: 3, mode: off}}}"
    objects = render(values=json.dumps({"experiment": as_file}))
    assert stored_experiment(objects) == parse_yaml(as_file, "it")


@needs_helm
def test_a_variable_of_ones_own_takes_the_place_of_the_charts():
    name = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
    values = {"experiment": {"env": "x"}, "learner": {"env": [{"name": name, "value": "9"}]}}
    job = render(values=json.dumps(values))["Job", "learner"]
    (container,) = job["spec"]["template"]["spec"]["containers"]
    (usual,) = pod("learner")["containers"]
    assert sorted(each["name"] for each in container["env"]) == sorted(
        e["name"] for e in usual["env"]
    )
    assert {"name": name, "value": "9"} in container["env"]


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
