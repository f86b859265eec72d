"""This script changes every value of the chart with `helm upgrade`, against a real API server.

An upgrade must give what a fresh install would, with the same tokens and volumes, or be refused
before it changes anything. Each case starts once from this chart, and once from the last release's.

It needs root, git, helm, kubectl, kube-apiserver, kube-controller-manager, kube-scheduler and etcd.
They talk over the loopback of a network namespace. There is no node, so no pod runs.
"""

import argparse
import functools
import itertools
import json
import re
import shlex
import signal

from checks import ROOT, add_work_option, check, fresh_folder, load_yaml, output
from cluster import start_control_plane
from hosts import network, wait_until
from upgrade_cases import CASES, CENTRAL, CLAIM, FREE_CHANGES, LOCAL, OWN

RELEASED = "91143a3"
LIMIT_SECONDS = 3600
_KINDS = "secrets,configmaps,pvc,services,deployments,statefulsets,jobs,hpa,pdb,networkpolicies"


class WrongError(Exception):
    """One case went wrong, and the others can still be tried."""


def expect(holds, complaint):
    if not holds:
        raise WrongError(complaint)


def nested(dotted):
    values = {}
    for key, value in ({"experiment": LOCAL} | dotted).items():
        *groups, last = key.split(".")
        functools.reduce(lambda at, group: at.setdefault(group, {}), groups, values)[last] = value
    return json.dumps(values)


def by_name(objects):
    return {(each["kind"], each["metadata"]["name"]): each for each in objects if each}


def jobs_of(objects):
    return [name for kind, name in objects if kind == "Job"]


def differences(wanted, found, place):
    """The server adds defaults, so `found` may have more keys, but no more items in a list."""
    if isinstance(wanted, dict) and isinstance(found, dict):
        for key, value in wanted.items():
            yield from differences(value, found.get(key), f"{place}.{key}")
    elif isinstance(wanted, list) and isinstance(found, list) and len(wanted) == len(found):
        for index, pair in enumerate(zip(wanted, found, strict=True)):
            yield from differences(*pair, f"{place}[{index}]")
    elif str(wanted) != str(found):
        yield f"{place} is {found}, not {wanted}"


class Release:
    """A Release is one install of the chart, in a namespace of its own."""

    _numbers = itertools.count()

    def __init__(self, run, chart):
        self._run, self.chart, self.namespace = run, chart, f"case-{next(self._numbers)}"
        self.kubectl("create", "namespace", self.namespace)
        own = f"--from-literal=experiment.yaml={json.dumps(CENTRAL)}"
        self.kubectl("create", "configmap", OWN["experimentConfigMap"], own)

    def kubectl(self, *words, **options):
        result = self._run("kubectl", f"--namespace={self.namespace}", *words, **options)
        expect(result.returncode == 0, result.stderr)
        return result.stdout

    def helm(self, *words, **options):
        return self._run("helm", f"--namespace={self.namespace}", *words, **options)

    def try_upgrade(self, values, chart=None):
        words = ("upgrade", "--install", "run", chart or self.chart, "--values=-")
        return self.helm(*words, input=nested(values))

    def upgrade(self, values, chart=None):
        result = self.try_upgrade(values, chart)
        expect(result.returncode == 0, result.stderr)
        return result.stdout

    def objects(self, kinds=_KINDS):
        return by_name(json.loads(self.kubectl("get", kinds, "--output=json"))["items"])

    def install(self, values, chart, is_bound=True):
        if values.get("secrets.create") is False:
            for name in ("tokens", "authority", "replay-tls"):
                self.kubectl("create", "secret", "generic", name, "--from-literal=mine=1")
        self.upgrade(values, chart)
        self.settle()
        if is_bound:
            self._bind()

    def settle(self):
        wait_until(self._has_settled, "the controllers")

    def _has_settled(self):
        """Each shard's claim would now go with the StatefulSet, and the autoscaler has acted."""
        objects = self.objects("pvc,hpa,deployments")
        claims = [objects.get((CLAIM, f"snapshots-replay-{shard}")) for shard in range(2)]
        autoscaler = objects.get(("HorizontalPodAutoscaler", "actor"))
        least = autoscaler["spec"]["minReplicas"] if autoscaler else 0
        has_scaled = objects["Deployment", "actor"]["spec"]["replicas"] >= least
        return has_scaled and all(c and "ownerReferences" in c["metadata"] for c in claims)

    def _bind(self):
        """Each claim gets a volume, as a provisioner would give it."""
        volumes = []
        for (_, name), claim in self.objects("pvc").items():
            spec = {key: claim["spec"][key] for key in ("accessModes", "storageClassName")}
            spec["capacity"] = claim["spec"]["resources"]["requests"]
            spec["claimRef"] = {"namespace": self.namespace, "name": name}
            spec["hostPath"] = {"path": "/never-mounted"}
            volume = {"apiVersion": "v1", "kind": "PersistentVolume", "spec": spec}
            volumes.append(volume | {"metadata": {"name": f"{self.namespace}-{name}"}})
        self.kubectl("create", "--filename=-", input="\n".join(map(json.dumps, volumes)))
        self.kubectl("annotate", "pvc", "--all", "woken=yes")  # or binding waits for a 15 s timer
        self.kubectl("wait", "pvc", "--all", "--for=jsonpath={.status.phase}=Bound")

    def follow(self, message, most=None):
        """The kubectl commands in the chart's message are run, or only the first few."""
        commands = re.findall(r"kubectl -n \S+ ((?:delete|patch|annotate) [^`\n]+)", message)
        for command in commands[:most]:
            self.kubectl(*shlex.split(command))

    def check_as_fresh(self, values, live):
        """`helm template` does not see the cluster, so it says what a fresh install would make."""
        if own := values.get("experimentConfigMap"):
            text = live["ConfigMap", own]["data"]["experiment.yaml"]
            values = values | {"experiment": text, "experimentConfigMap": ""}
        text = self.helm("template", "run", self.chart, "--values=-", input=nested(values)).stdout
        if own:
            text = text.replace('{name: "experiment"', f'{{name: "{own}"')
        jobs = jobs_of(live)
        expect(len(jobs) == 1, f"There are the Jobs {jobs}.")
        fresh = by_name(load_yaml(re.sub(r"learner-[0-9a-f]{8}", jobs[0], text)))
        if own:
            del fresh["ConfigMap", "experiment"]
        expect(fresh.keys() <= live.keys(), f"These are missing: {fresh.keys() - live.keys()}")
        may_stay = ("Secret", "ConfigMap", CLAIM)
        left = {key for key in live.keys() - fresh.keys() if key[0] not in may_stay}
        expect(not left, f"These were left behind: {left}")
        # The chart keeps these as they are, and check_kept and the cases look at them.
        del fresh["StatefulSet", "replay"]["spec"]["volumeClaimTemplates"]
        if ("Service", "inference") in fresh:
            fresh["Service", "inference"]["spec"].pop("clusterIP", None)
        if claim := fresh.get((CLAIM, "runs")):
            if live[CLAIM, "runs"]["spec"]["accessModes"] == ["ReadWriteMany"]:
                del claim["spec"]["accessModes"]
            requests = claim["spec"]["resources"]["requests"]
            requests["storage"] = requests["storage"].replace("10240Mi", "10Gi")
        for key, wanted in fresh.items():
            if key[0] != "Secret":
                wrong = list(differences(wanted, live[key], "/".join(key)))
                expect(not wrong, "\n".join(wrong))

    def check(self, values, before):
        live = self.objects()
        self.check_as_fresh(values, live)
        check_kept(before, live, values.get("tls.enabled", True))
        return live


def check_kept(before, live, has_tls):
    secrets = ("tokens", "authority", "replay-tls") if has_tls else ("tokens",)
    for (kind, name), old in before.items():
        if kind == CLAIM or (kind == "Secret" and name in secrets):
            new = live.get((kind, name), {"metadata": {}})
            is_same = new["metadata"].get("uid") == old["metadata"]["uid"]
            is_going = "deletionTimestamp" in new["metadata"]
            expect(
                is_same and not is_going and new.get("data") == old.get("data"), f"{name} is lost."
            )


def contents(objects):
    """Helm's record of the release is a Secret, and so is among them."""
    return {
        key: (each["metadata"]["uid"], each.get("spec"), each.get("data"))
        for key, each in objects.items()
        if key != ("ConfigMap", "kube-root-ca.crt")
    }


def try_refused(release, case, before):
    result = release.try_upgrade(case.after)
    expect(result.returncode and case.refusal in result.stderr, f"Not refused: {result.stderr}")
    expect(contents(release.objects()) == contents(before), "It changed something, though refused.")
    if "`kubectl" not in result.stderr:
        values = [case.before, *case.between][-1]
        release.upgrade(values)
        release.check(values, before)
        return "refused"
    for _ in range(3):  # one message for each Secret
        release.follow(result.stderr, most=1)
        if (result := release.try_upgrade(case.after)).returncode == 0:
            break
    expect(result.returncode == 0, result.stderr)
    if case.replaces:
        before = {
            key: each for key, each in before.items() if key[0] != case.replaces or key[1] == "runs"
        }
    if case.replaces == CLAIM:
        claim = wait_until(
            lambda: release.objects("pvc").get((CLAIM, "snapshots-replay-0")), "a new claim"
        )
        wanted = case.after.get("replay.snapshots.storageClass", "growing")
        expect(claim["spec"]["storageClassName"] == wanted, "The new volume has the old class.")
    release.check(case.after, before)
    return "refused, and its way out works"


def try_warned(release, case, before):
    said = release.upgrade(case.after)
    expect(case.warning in said, f"No warning: {said}")
    release.check(case.after, before)
    release.follow(said)
    said = release.upgrade(case.after)
    live = release.check(case.after, before)
    size = case.after["replay.snapshots.size"]
    (template,) = live["StatefulSet", "replay"]["spec"]["volumeClaimTemplates"]
    claims = [template] + [live[CLAIM, f"snapshots-replay-{shard}"] for shard in range(2)]
    has_size = [each["spec"]["resources"]["requests"]["storage"] == size for each in claims]
    expect(has_size[0] and all(has_size) != ("WARNING" in said), f"{has_size}, yet: {said}")
    return "warns, and its commands keep the snapshots"


def try_case(release, first_chart, case, helm_version):
    release.install(case.before, first_chart, case.is_bound)
    for values in case.between:
        release.upgrade(values)
        release.settle()
    before = release.objects()
    if case.refusal and helm_version.startswith(case.refused_by):
        return try_refused(release, case, before)
    if case.warning:
        return try_warned(release, case, before)
    said = release.upgrade(case.after)
    expect("WARNING" not in said, said)
    release.check(case.after, before)
    return "upgrades"


def try_free_changes(release, first_chart, _case, _helm_version):
    values = dict(OWN) if first_chart == release.chart else {"experiment": CENTRAL}
    release.install(values, first_chart)
    before, changes = release.objects(), [dict([change]) for change in FREE_CHANGES.items()]
    for change in changes if first_chart == release.chart else [FREE_CHANGES]:
        values |= change
        release.upgrade(values)
        before = release.check(values, before)
    return "upgrade"


def try_own_edit(release, first_chart, _case, _helm_version):
    release.install(OWN, first_chart)
    release.upgrade(OWN)
    before = release.objects()
    release.upgrade(OWN)
    expect(jobs_of(release.objects()) == jobs_of(before), "The Job was replaced for nothing.")
    edit = {"data": {"experiment.yaml": json.dumps(LOCAL)}}
    release.kubectl("patch", "configmap", OWN["experimentConfigMap"], "-p", json.dumps(edit))
    release.upgrade(OWN)
    expect(jobs_of(release.check(OWN, before)) != jobs_of(before), "The Job was not replaced.")
    return "replaces the Job"


def try_reuse(release, first_chart, _case, helm_version):
    release.install({"experiment": LOCAL | {"steps": None}}, first_chart)
    upgrade = ("upgrade", "run", release.chart, "--set=image.tag=next")
    result = release.helm(*upgrade, "--reuse-values")
    if is_refused := helm_version.startswith("v3."):
        expect("--reset-then-reuse-values" in result.stderr, f"Not refused: {result.stderr}")
        result = release.helm(*upgrade, "--reset-then-reuse-values")
    expect(result.returncode == 0, result.stderr)
    text = release.objects("configmaps")["ConfigMap", "experiment"]["data"]["experiment.yaml"]
    expect("steps: null" in text, text)
    return "refused, and its way out works" if is_refused else "upgrades"


def try_after_failure(release, first_chart, _case, _helm_version):
    """The released chart fails halfway through this upgrade, and leaves the release so."""
    values = {"experiment": CENTRAL, "inference.replicas": 2}
    release.install(values, first_chart)
    before = release.objects()
    values |= {"inference.replicas": 1, "replay.snapshots.size": "5Gi", "image.tag": "next"}
    has_failed = release.try_upgrade(values, first_chart).returncode != 0
    expect(has_failed == (first_chart != release.chart), f"The first try failed: {has_failed}.")
    if has_failed:
        said = release.try_upgrade(values).stderr
        expect("The last upgrade failed" in said, f"Not refused: {said}")
        release.follow(said)
    release.upgrade(values)
    release.check(values, before)
    return "refused, and its way out works" if has_failed else "upgrades"


def try_rollback(release, first_chart, _case, _helm_version):
    values = {"experiment": CENTRAL, "inference.replicas": 2}
    release.install(values, first_chart)
    before = release.objects()
    release.upgrade(
        values | {"inference.replicas": 1, "replay.snapshots.size": "5Gi", "image.tag": "next"}
    )
    result = release.helm("rollback", "run")
    expect(result.returncode == 0, result.stderr)
    live = release.objects()
    check_kept(before, live, has_tls=True)
    expect(jobs_of(live) == jobs_of(before), f"It has the Jobs {jobs_of(live)}.")
    return "goes back"


def check_every_value_has_a_case(chart):
    def leaves(schema, prefix=""):
        for key, inner in schema["properties"].items():
            yield from leaves(inner, f"{prefix}{key}.") if "properties" in inner else [prefix + key]

    known = set(leaves(json.loads((chart / "values.schema.json").read_text())))
    changed = {
        key
        for case in CASES
        for key in case.before | case.after
        if case.before.get(key) != case.after.get(key)
    }
    untried = known - changed - FREE_CHANGES.keys()
    check(not untried, f"each of the {len(known)} values is changed by some case", untried)


def released_chart(folder):
    output("git", "-C", ROOT, "archive", f"--output={folder / 'old.tar'}", RELEASED, "docker/chart")
    output("tar", "-xf", "old.tar", cwd=folder)
    return folder / "docker/chart"


def add_storage_classes(kubectl):
    for name, grows in (("growing", True), ("fixed", False)):
        is_default = {"storageclass.kubernetes.io/is-default-class": str(grows).lower()}
        made = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass"}
        made["metadata"] = {"name": name, "annotations": is_default}
        made |= {"provisioner": "example.com/none", "allowVolumeExpansion": grows}
        kubectl("create", "--filename=-", input=json.dumps(made), check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("only", nargs="?", default="", help="a pattern for the names of cases")
    add_work_option(parser)
    options = parser.parse_args()
    signal.signal(signal.SIGALRM, lambda *_: check(False, f"it ends in {LIMIT_SECONDS} s"))
    signal.alarm(LIMIT_SECONDS)
    folder, chart = fresh_folder(options.work / "upgrades"), ROOT / "docker/chart"
    check_every_value_has_a_case(chart)
    starts = {"this chart": chart, "the release": released_chart(folder)}
    trials = {case.name: (try_case, case) for case in CASES}
    trials[f"{len(FREE_CHANGES)} other values"] = (try_free_changes, None)
    trials["an edit of one's own ConfigMap"] = (try_own_edit, None)
    trials["a null with --reuse-values"] = (try_reuse, None)
    trials["a second try"] = (try_after_failure, None)
    trials["helm rollback"] = (try_rollback, None)
    chosen = [name for name in trials if re.search(options.only, name)]
    if not chosen:
        parser.error(f"no case matches {options.only!r}")
    version, wrong = output("helm", "version", "--short"), []
    with network() as lan:
        kubectl = start_control_plane(host := lan.add("cluster"), folder, "127.0.0.1")
        add_storage_classes(kubectl)

        def run(program, *words, **more):
            if program == "kubectl":
                return kubectl(*words, **more)
            return host.run(program, f"--kubeconfig={folder / 'kubeconfig'}", *words, **more)

        for name, (start, first_chart) in itertools.product(chosen, starts.items()):
            trial, case = trials[name]
            try:
                line = f"ok    {name}, from {start}: "
                line += trial(Release(run, chart), first_chart, case, version)
            except (WrongError, TimeoutError) as error:
                wrong.append(line := f"FAIL  {name}, from {start}\n{error}")
            print(line, flush=True)
    check(
        not wrong, f"all {2 * len(chosen)} cases hold with Helm {version}", f"{len(wrong)} do not"
    )


if __name__ == "__main__":
    main()
