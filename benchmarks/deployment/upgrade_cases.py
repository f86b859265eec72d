"""This module lists the changes that upgrades.py tries, with values written by dotted key."""

from dataclasses import dataclass, field

CLAIM = "PersistentVolumeClaim"
ROLES = ("replay", "actor", "learner", "inference")
LOCAL = {"env": "CartPole-v1"}
CENTRAL = LOCAL | {"actor": {"inference": "central"}}
OWN = {"experiment": None, "experimentConfigMap": "mine"}
URL = {"run.out": "s3://bucket/run"}
TWO_NODES = {"learner.nodes": 2}


@dataclass
class Case:
    name: str
    before: dict
    after: dict
    refusal: str = ""
    """The upgrade must fail with these words, and succeed after the commands that it names."""
    warning: str = ""
    """The upgrade must succeed with these words, which go after the commands that it names."""
    between: list[dict] = field(default_factory=list)
    """The release passes through these values first."""
    is_bound: bool = True
    replaces: str = ""
    """The way out says that it replaces objects of this kind. The claim `runs` is never one."""
    refused_by: str = ""
    """Only a Helm whose version starts so must refuse. With any other, the upgrade succeeds."""


def _of_every_role(role):
    term = {"key": "zone", "operator": "Exists"}
    preferred = [{"weight": 1, "preference": {"matchExpressions": [term]}}]
    values = {
        "image": f"mine/{role}:1",
        "env": [{"name": "HEADRACE_LOG_FORMAT", "value": "text"}, {"name": "MINE", "value": "1"}],
        "envFrom": [{"secretRef": {"name": "keys"}}],
        "nodeSelector": {"pool": role},
        "affinity": {
            "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}
        },
        "tolerations": [term],
        "serviceAccountName": "default",
        "tmpSize": "2Gi",
        "resources": {"requests": {"cpu": "500m"}},
    }
    return {f"{role}.{key}": value for key, value in values.items()}


FREE_CHANGES = {
    "image.prefix": "mine/",
    "image.tag": "next",
    "image.pullPolicy": "Always",
    "image.pullSecrets": [{"name": "login"}],
    "allowImport": ["mine"],
    "run.out": "/runs/other",
    "networkPolicy.monitoringNamespace": "watch",
    "networkPolicy.enabled": False,
    "probes.timeoutSeconds": 9,
    "replay.shards": 3,
    "actor.replicas": 2,
    "actor.autoscaler.minReplicas": 2,
    "actor.autoscaler.maxReplicas": 8,
    "learner.gpus": 2,
    "learner.backoffLimit": 3,
    "inference.gpus": 1,
    "inference.replicas": 3,
    "serve.replicas": 1,
    "serve.checkpoint": "last",
    "serve.follow": False,
    "simulators.service.type": "NodePort",
    "simulators.service.annotations": {"team": "mine"},
    "simulators.from": [{"namespaceSelector": {}}],
    "simulators.hostnames": ["policy.example"],
    **_of_every_role("serve"),
    "global": {"team": "mine"},
    **{key: value for role in ROLES for key, value in _of_every_role(role).items()},
    "tls.enabled": False,
}
"""These values may change at any time. They are tried one after another on one release."""


def _both_ways(name, one, other):
    return [Case(name, one, other), Case(f"{name}, back", other, one)]


def _replicas(count):
    return {"experiment": CENTRAL, "inference.replicas": count}


def _runs(**volume):
    return {f"run.volume.{key}": value for key, value in volume.items()}


def _snapshots(**volume):
    return {f"replay.snapshots.{key}": value for key, value in volume.items()}


_AUTOSCALED = {"actor.autoscaler.enabled": True, "actor.autoscaler.minReplicas": 2}
_BOTH_CLASSES = _runs(storageClass="fixed") | _snapshots(storageClass="fixed")
_SIZE, _CLASS = "has not taken effect", "storageClass is"

# The cluster has the storage classes `growing`, which is its default, and `fixed`.
CASES = [
    Case("no value", {}, {}),
    Case("experiment", {}, {"experiment": LOCAL | {"seed": 1}}),
    Case("image.tag with experimentConfigMap", OWN, OWN | {"image.tag": "next"}),
    *_both_ways("experimentConfigMap", {}, OWN),
    Case(
        "the chart's ConfigMap as one's own",
        {},
        OWN | {"experimentConfigMap": "experiment"},
        "would delete",
    ),
    *_both_ways("central inference", {}, _replicas(2)),
    *_both_ways("inference.replicas", _replicas(2), _replicas(1)),
    Case("snapshots grow", {}, _snapshots(size="5Gi"), warning=_SIZE),
    Case("snapshots shrink", {}, _snapshots(size="1Gi"), warning="cannot shrink"),
    Case("snapshots in other units", {}, _snapshots(size="2048Mi")),
    Case("snapshots get a class", {}, _snapshots(storageClass="fixed"), _CLASS, replaces=CLAIM),
    Case(
        "snapshots lose their class", _snapshots(storageClass="fixed"), {}, _CLASS, replaces=CLAIM
    ),
    Case(
        "the default class by name",
        {},
        _runs(storageClass="growing") | _snapshots(storageClass="growing"),
    ),
    Case("named classes stay", _BOTH_CLASSES, _BOTH_CLASSES | {"image.tag": "next"}),
    Case("runs grows", {}, _runs(size="20Gi")),
    Case("runs in other units", {}, _runs(size="10240Mi"), is_bound=False),
    Case("runs grows unbound", {}, _runs(size="20Gi"), "until it is bound", is_bound=False),
    Case(
        "runs grows in a fixed class",
        _BOTH_CLASSES,
        _BOTH_CLASSES | _runs(size="20Gi"),
        "allowVolumeExpansion",
    ),
    Case("runs shrinks", {}, _runs(size="10G"), "cannot shrink"),
    Case("runs gets a class", {}, _runs(storageClass="fixed"), _CLASS),
    Case("runs loses its class", _runs(storageClass="fixed"), {}, _CLASS),
    Case("run.volume.accessMode", {}, _runs(accessMode="ReadWriteMany"), "accessMode is"),
    Case("a second node", {}, TWO_NODES, "must be ReadWriteMany"),
    Case("a second node on one machine", {}, TWO_NODES | _runs(accessMode="ReadWriteOnce")),
    Case("a second node with a URL", {}, TWO_NODES | URL),
    Case("one node of two", TWO_NODES, {}),
    Case("two nodes again", TWO_NODES, TWO_NODES, between=[{}]),
    *_both_ways("run.out as a URL", {}, URL),
    Case("back to the kept volume", {}, {}, between=[URL]),
    Case("back to it with two nodes", {}, TWO_NODES, "must be ReadWriteMany", between=[URL]),
    Case("fewer shards and more again", {}, {}, between=[{"replay.shards": 1}]),
    Case("TLS on", {"tls.enabled": False}, {}),
    Case("secrets of one's own", {}, {"secrets.create": False}, "would delete"),
    Case(
        "secrets of the chart's",
        {"secrets.create": False},
        {},
        "did not make it",
        replaces="Secret",
    ),
    *_both_ways("the autoscaler", {}, _AUTOSCALED),
    Case("the autoscaler on and off", {}, {}, between=[_AUTOSCALED]),
    Case(
        "a null is removed",
        {"experiment": LOCAL | {"steps": None}},
        {},
        "steps was null",
        refused_by="v3.",
    ),
]
