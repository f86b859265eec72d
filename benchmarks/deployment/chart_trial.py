"""Trains with the Helm chart through a deleted actor, a deleted shard and an evicted learner."""

import json
import re
import secrets
import subprocess

from archives import archive, stand_in
from checks import ROOT, check
from cluster import add_volumes, start_cluster, start_logged
from guest import HOST, booted, image_disk
from hosts import network, wait_until
from queries import check_queries
from storage_trial import headrace_on, start_s3

_SMALL = {"requests": {"cpu": "100m", "memory": "256Mi"}}


class Release:
    def __init__(self, run, namespace, values):
        """`run` runs kubectl or helm, which find the cluster by themselves."""
        self._run, self.namespace, self._values = run, namespace, values

    def call(self, program, *words, **options):
        result = self._run(program, f"--namespace={self.namespace}", *words, **options)
        if result.returncode:
            raise SystemExit(f"FAIL  {program} {words}\n{result.stdout}{result.stderr}")
        return result.stdout

    def install(self, **experiment):
        values = self._values | {"experiment": self._values["experiment"] | experiment}
        words = ("upgrade", "--install", "run", ROOT / "docker/chart", "--values=-")
        self.call("helm", *words, input=json.dumps(values))

    def items(self, kind, *flags):
        return json.loads(self.call("kubectl", "get", kind, "--output=json", *flags))["items"]

    def pods(self, role):
        return self.items("pods", f"--selector=app.kubernetes.io/component={role}")

    def ready(self, role):
        pods = [pod for pod in self.pods(role) if "deletionTimestamp" not in pod["metadata"]]
        return [pod["metadata"] for pod in pods if has_condition(pod, "Ready")]

    def logs(self, name, *flags):
        return self._run("kubectl", f"--namespace={self.namespace}", "logs", name, *flags).stdout

    def steps(self):
        """As the rank 0 that is running last logged them."""
        said = "".join(self.logs(pod["name"], "--tail=10") for pod in self.ready("learner"))
        found = re.findall(r"([\d,]+)/[\d,]+ steps", said)
        return int(found[-1].replace(",", "")) if found else 0

    def wait_for_steps(self, past):
        return wait_until(lambda: (n := self.steps()) > past and n, "an update", 2400, pause=5)

    def wait_for_job(self):
        def outcome():
            (job,) = self.items("jobs")
            return next((kind for kind in ("Complete", "Failed") if has_condition(job, kind)), None)

        return wait_until(outcome, "the Job to end", 3600, pause=5)


def has_condition(item, kind):
    return any(
        c["type"] == kind and c["status"] == "True" for c in item["status"].get("conditions", ())
    )


def replace_pod(release, role):
    old = release.ready(role)[0]
    count = len(release.ready(role))
    release.call("kubectl", "delete", "pod", old["name"], timeout=600)
    wait_until(lambda: len(release.ready(role)) == count, f"another {role}", 1200, pause=3)
    steps = release.wait_for_steps(release.steps() + 1024)
    is_new = old["uid"] not in [pod["uid"] for pod in release.ready(role)]
    check(is_new, f"a deleted {role} pod is replaced, and training goes on, at {steps:,} steps")
    containers = [c for pod in release.items("pods") for c in pod["status"]["containerStatuses"]]
    restarted = [each["name"] for each in containers if each["restartCount"]]
    check(not restarted, "and no other container is restarted", restarted)


def evict_learner(release):
    old = release.ready("learner")
    steps = release.steps()
    name = max(pod["name"] for pod in old)
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/{release.namespace}/pods/{name}/eviction"
    release.call("kubectl", "create", f"--raw={path}", "--filename=-", input=json.dumps(eviction))
    names = {pod["name"] for pod in old}
    check(release.wait_for_job() == "Complete", "the Job completes after an eviction of rank 1")
    last = [
        p["metadata"]["name"]
        for p in release.pods("learner")
        if p["status"]["phase"] == "Succeeded"
    ]
    said = release.logs(min(last))
    resumed = re.search(r"Resuming from \S+/(\d+)", said)
    holds = len(last) == 2 and names.isdisjoint(last) and resumed and int(resumed[1]) >= steps
    check(holds, f"both pods were replaced, and resumed from past {steps:,} steps", said)


def try_chart(release, while_running=lambda: None):
    release.call("kubectl", "create", "namespace", release.namespace)
    level = "pod-security.kubernetes.io/enforce=restricted"
    release.call("kubectl", "label", "namespace", release.namespace, level)
    try:
        release.install(algorithm={"epoks": 2})
        outcome = release.wait_for_job()
        failed = [pod["metadata"]["name"] for pod in release.pods("learner")]
        said = "".join(release.logs(name, "--container=check") for name in failed)
        holds = outcome == "Failed" and len(failed) <= 2 and "epoks" in said
        check(holds, "a misspelt key fails the Job at once, by name", said)
        tokens = release.items("secrets", "--field-selector=metadata.name=tokens")[0]["data"]
        release.install()
        kept = release.items("secrets", "--field-selector=metadata.name=tokens")[0]["data"]
        check(kept == tokens, "an upgrade makes a new Job, and keeps the tokens")
        release.wait_for_steps(0)
        print("ok    it trains, with TLS, central inference and two learner pods", flush=True)
        while_running()
        replace_pod(release, "actor")
        replace_pod(release, "replay")
        evict_learner(release)
    except BaseException:
        print(release.call("kubectl", "get", "pods,events"))
        for pod in release.items("pods"):
            print(pod["metadata"]["name"], release.logs(pod["metadata"]["name"], "--tail=20"))
        raise


def values_for(steps):
    experiment = {"env": "CartPole-v1", "steps": steps, "checkpoint": {"every_seconds": 60}}
    experiment["actor"] = {"inference": "central", "envs": 32}
    values = {role: {"resources": _SMALL} for role in ("replay", "actor", "learner", "inference")}
    values["replay"]["shards"] = 1
    values["actor"]["replicas"] = 1
    values["learner"]["nodes"] = 2
    return values | {"experiment": experiment}


def on_own_cluster(options, folder):
    """It must have the images headrace-replay, -actor and -cpu, tagged dev, and a provisioner."""

    def run(*words, timeout=120, **more):
        return subprocess.run(words, text=True, capture_output=True, timeout=timeout, **more)

    values = values_for(2_000_000) | {"run": {"volume": {"accessMode": "ReadWriteOnce"}}}
    release = Release(run, f"headrace-trial-{secrets.token_hex(4)}", values)
    try:
        try_chart(release)
    finally:
        release.call("kubectl", "delete", "namespace", release.namespace, "--wait=false")


def start_prometheus(host, folder):
    """With the project's own settings, and the cluster's address added."""
    monitoring = ROOT / "docker/monitoring"
    text = (monitoring / "prometheus-kubernetes.yaml").read_text()
    text = text.replace("- role: pod\n", "- role: pod\n        kubeconfig_file: kubeconfig\n")
    (folder / "prometheus.yml").write_text(
        text.replace("rules.yaml", str(monitoring / "rules.yaml"))
    )
    start_logged(host, folder, "prometheus")


def in_guest(options, folder):
    work, steps = options.work, 60_000
    stand_in(work, "pause", "localhost/base", '["/bin/sleep", "infinity"]')
    archives = [archive(work, name) for name in ("pause", "replay", "actor", "cpu")]
    images = image_disk(work, archives, "k8s.io")
    with network() as lan, booted(lan.add("cluster"), work, folder, images) as guest:
        host = guest.host
        kubectl = start_cluster(guest, folder)
        print("     ", kubectl("get", "nodes", "--output=wide").stdout.splitlines()[1])
        add_volumes(guest, kubectl, 1)
        start_prometheus(host, folder)
        variables = start_s3(host, HOST, folder)
        values = values_for(steps) | {"run": {"out": "s3://runs/cartpole"}}
        values |= {"image": {"prefix": "localhost/"}, "probes": {"timeoutSeconds": 30}}
        values["learner"]["env"] = [{"name": k, "value": v} for k, v in variables.items()]

        def run(program, *words, **more):
            return host.run(program, f"--kubeconfig={folder / 'kubeconfig'}", *words, **more)

        def watch():
            roles = {"replay": 1, "actor": 1, "inference": 1, "learner": 2}
            check_queries(lambda path: host.get("127.0.0.1", 9090, path), "headrace", roles)

        try_chart(Release(run, "headrace", values), watch)
        read = headrace_on(host, folder, variables)
        status = json.loads(read("status", "s3://runs/cartpole", "--json"))
        result = json.loads(read("eval", "s3://runs/cartpole", "--json"))
        claim = f"another machine reads the run from S3: {status['steps']:,} steps, and a return of"
        check(status["finished"] and status["steps"] >= steps, f"{claim} {result['mean_return']}")
