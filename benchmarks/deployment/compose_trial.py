"""Takes compose through a mistake, scaling, a killed server, `down`, and to its target."""

import contextlib
import json
import re
import secrets
import shlex
import shutil
import subprocess
import urllib.request

from archives import archive, stand_in
from checks import ROOT, check, load_yaml
from guest import booted, image_disk
from hosts import network, wait_until
from queries import check_queries

_KILL_CHILD = "import psutil; psutil.Process(1).children()[0].kill()"
# Under emulation, a check every 5 s would take most of a core.
_PATIENT = {"healthcheck": {"interval": "45s", "timeout": "60s", "start_period": "900s"}}
_PATIENT["healthcheck"]["start_interval"] = "20s"


class Compose:
    def __init__(self, run, folder, project, overrides=()):
        self._run = run
        files = (f"--file={folder}/{name}" for name in ("compose.yaml", *overrides))
        self._command = ("docker", "compose", f"--project-name={project}", "--ansi=never", *files)

    def attempt(self, experiment, *words):
        return self._run("env", f"EXPERIMENT=./inputs/{experiment}", *self._command, *words)

    def __call__(self, *words, experiment="endless.yaml"):
        result = self.attempt(experiment, *words)
        if result.returncode:
            raise SystemExit(f"FAIL  compose {shlex.join(words)}\n{result.stdout}{result.stderr}")
        return result.stdout

    def containers(self, *services):
        ids = self("ps", "--all", "--quiet", *services).split()
        return json.loads(self._run("docker", "inspect", *ids).stdout) if ids else []

    def steps(self):
        """As the learner last logged them."""
        found = re.findall(r"([\d,]+)/[\d,]+ steps", self("logs", "--tail=10", "learner"))
        return int(found[-1].replace(",", "")) if found else 0

    def wait_for_steps(self, past):
        return wait_until(lambda: (n := self.steps()) > past and n, "an update", 1800, pause=10)


def prepare(folder):
    docker = folder / "docker"
    shutil.copytree(ROOT / "docker", docker, ignore=shutil.ignore_patterns("secrets", ".env"))
    text = (docker / "inputs/experiment.yaml").read_text()
    (docker / "inputs/endless.yaml").write_text(re.sub(r"target_return: .*\n", "", text))
    (docker / "inputs/mistaken.yaml").write_text(text + "algorithm: {epoks: 2}\n")
    return docker


def try_mistake(compose):
    result = compose.attempt("mistaken.yaml", "up", "--detach")
    said = compose("logs", "check")
    check(
        result.returncode and said.count("epoks") == 1, "a misspelt key fails once, by name", said
    )
    started = [each["Name"] for each in compose.containers() if each["State"]["Running"]]
    check(not started, "and no role starts", started)
    compose("down")


def check_confinement(compose, count):
    roles = ("replay", "learner", "actor")

    def are_healthy():
        states = [each["State"].get("Health", {}) for each in compose.containers(*roles)]
        return [state.get("Status") for state in states] == ["healthy"] * count

    wait_until(are_healthy, "every health check", 1200, pause=15)
    print(f"ok    {count} containers pass their health checks", flush=True)
    probe = "id -u; cat /sys/fs/cgroup/memory.peak /sys/fs/cgroup/memory.max; cat /tokens/*/token"
    tokens = {}
    for role in roles:
        user, peak, limit, tokens[role] = compose("exec", "-T", role, "sh", "-c", probe).split()
        claim = f"{role} runs as user {user}, and peaked at {int(peak) >> 20} MiB"
        check(user == "10001" and int(peak) < int(limit), f"{claim} of {int(limit) >> 20}")
    are_apart = tokens["replay"] == tokens["actor"] + tokens["learner"]
    check(are_apart and tokens["actor"] != tokens["learner"], "actors have only their own token")


def try_faults(compose, get):
    compose("--profile=monitoring", "up", "--detach", "replay", "learner", "actor", "prometheus")
    steps = compose.wait_for_steps(0)
    compose("up", "--detach", "--no-recreate", "--no-deps", "--scale=actor=3", "actor")
    check_confinement(compose, 5)
    check_queries(get, "compose", {"replay": 1, "learner": 1, "actor": 3})
    status = json.loads(compose("exec", "-T", "actor", "headrace", "status", "--json"))
    check(len(status["actors"]) == 3, "after scaling, status lists 3 actors", status)
    compose.attempt("endless.yaml", "exec", "-T", "replay", "python", "-c", _KILL_CHILD)
    wait_until(lambda: compose.containers("replay")[0]["RestartCount"], "a restart", 600, pause=5)
    steps = compose.wait_for_steps(compose.steps() + 2048)
    restarts = sum(each["RestartCount"] for each in compose.containers("learner", "actor"))
    check(not restarts, "a killed replay is restarted, and the others go on without a restart")
    compose("--profile=monitoring", "down")
    return steps


def try_finish(compose, steps, target):
    result = compose.attempt("experiment.yaml", "up")
    said = re.sub(r".* steps/s  .*\n", "", result.stdout + result.stderr)
    check(not result.returncode, "`up` exits with 0", said)
    resumed = re.search(r"Resuming from \S+/(\d+)", said)
    check(
        resumed and int(resumed[1]) >= steps, f"`down` saved, and `up` resumes past {steps:,}", said
    )
    ended = re.search(rf"reached the target return of {target}\.\n.*\| (.*)", said)
    check(ended, f"it reaches its target: {ended and ended[1]}", said)
    ends = {c["Name"]: (c["State"]["ExitCode"], c["RestartCount"]) for c in compose.containers()}
    check(
        set(ends.values()) == {(0, 0)}, f"all {len(ends)} containers exit with 0, unrestarted", ends
    )


def try_compose(compose, get):
    target = load_yaml((ROOT / "docker/inputs/experiment.yaml").read_text())[0]["target_return"]
    compose("--profile=monitoring", "down", "--volumes")
    try:
        try_mistake(compose)
        try_finish(compose, try_faults(compose, get), target)
    except BaseException:
        print(compose.attempt("endless.yaml", "logs", "--tail=30").stdout)
        raise
    finally:
        compose("--profile=monitoring", "down", "--volumes")


def on_own_engine(options, folder):
    def run(*words):
        return subprocess.run(words, text=True, capture_output=True, timeout=3600)

    def get(path):
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:9090{path}", timeout=10).read()

    docker = prepare(folder)
    context = {"build": {"context": str(ROOT)}}
    services = dict.fromkeys(("tokens", "check", "replay", "learner", "actor"), context)
    (docker / "trial.yaml").write_text(json.dumps({"services": services}))
    compose = Compose(run, docker, f"headrace-trial-{secrets.token_hex(4)}", ["trial.yaml"])
    try:
        try_compose(compose, get)
    finally:
        compose("down", "--rmi=local")


def in_guest(options, folder):
    work = options.work
    stand_in(work, "prometheus", "scratch", '["/bin/prometheus"]', "prometheus")
    archives = [archive(work, name) for name in ("replay", "cpu", "prometheus")]
    docker = prepare(folder)
    services = dict.fromkeys(("replay", "learner", "actor"), _PATIENT)
    (docker / "trial.yaml").write_text(json.dumps({"services": services}))
    tags = {f"headrace-{name}": "replay" for name in ("tokens", "replay")}
    tags |= {f"headrace-{name}": "cpu" for name in ("check", "learner", "actor")}
    monitor = load_yaml((docker / "compose.yaml").read_text())[0]["services"]["prometheus"]
    tags[monitor["image"]] = "prometheus"
    images = image_disk(work, archives, "moby")
    with network() as lan, booted(lan.add("compose"), work, folder, images) as guest:
        guest.write("/etc/docker/daemon.json", '{"features": {"containerd-snapshotter": true}}')
        guest.shell("systemctl start containerd docker")
        guest.shell(
            "; ".join(f"docker tag localhost/headrace-{v}:dev {k}" for k, v in tags.items())
        )
        guest.put(docker, "/root/headrace/docker")
        guest.forward(9090)
        print("     ", guest.shell("docker --version; docker compose version").replace("\n", "; "))
        compose = Compose(guest.run, "/root/headrace/docker", "headrace", ["trial.yaml"])
        try_compose(compose, lambda path: guest.host.get("127.0.0.1", 9090, path))
