"""Reads containers, with their commands, variables and mounts, from an overlay."""

import base64
import collections
import re
from dataclasses import dataclass, field
from pathlib import Path

from checks import fresh_folder, load_yaml, output
from containers import Spec

_INDEX = "metadata.annotations['batch.kubernetes.io/job-completion-index']"


@dataclass
class Plan:
    specs: dict[str, Spec] = field(default_factory=dict)
    names: dict[str, list[str]] = field(default_factory=lambda: collections.defaultdict(list))
    """The DNS names of each container, beside its host name."""
    volumes: dict[str, Path] = field(default_factory=dict)

    def volume(self, folder, name):
        if name not in self.volumes:
            self.volumes[name] = fresh_folder(folder / "volumes" / name, owner=10001)
        return self.volumes[name]


def from_kubernetes(overlay, images, folder):
    rendered = load_yaml(output("kubectl", "kustomize", overlay))
    objects = {(each["kind"], each["metadata"]["name"]): each for each in rendered}
    services = {name: each["spec"] for (kind, name), each in objects.items() if kind == "Service"}
    plan = Plan()
    for (kind, name), workload in objects.items():
        if kind not in ("StatefulSet", "Deployment", "Job"):
            continue
        template = workload["spec"]["template"]
        subdomain = workload["spec"].get("serviceName") or template["spec"].get("subdomain")
        for index in range(workload["spec"].get("parallelism" if kind == "Job" else "replicas", 1)):
            spec = _pod(template["spec"], f"{name}-{index}", index, objects, images)
            _mount(spec, template["spec"], objects, plan, folder)
            plan.specs[spec.hostname] = spec
            for service, selecting in services.items():
                if selecting["selector"].items() <= template["metadata"]["labels"].items():
                    plan.names[spec.hostname].append(service)
                    if service == subdomain:
                        plan.names[spec.hostname].append(f"{spec.hostname}.{service}")
    return plan


def _data(objects, kind, name):
    decode = (lambda text: base64.b64decode(text).decode()) if kind == "Secret" else str
    return {key: decode(value) for key, value in objects[kind, name]["data"].items()}


def _pod(pod, hostname, index, objects, images):
    (container,), env = pod["containers"], {}
    for source in container.get("envFrom", []):
        env |= _data(objects, "Secret", source["secretRef"]["name"])
    for variable in container["env"]:
        match variable:
            case {"value": value}:
                pass
            case {"valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}:
                value = _data(objects, "Secret", secret)[key]
            case _:
                value = {_INDEX: str(index)}[variable["valueFrom"]["fieldRef"]["fieldPath"]]
        env[variable["name"]] = value
    memory = container["resources"]["limits"]["memory"]
    return Spec(
        image=images / re.search(r"headrace-(\w+)", container["image"])[1],
        hostname=hostname,
        entrypoint=container.get("command"),
        args=container["args"],
        env=env,
        restart={"Always": "always", "Never": "on-failure"}[pod.get("restartPolicy", "Always")],
        grace_seconds=pod["terminationGracePeriodSeconds"],
        memory_limit=int(memory[:-2]) << {"Mi": 20, "Gi": 30}[memory[-2:]],
        probes=[
            (port["containerPort"], probe["httpGet"]["path"])
            for key, probe in container.items()
            for port in container["ports"]
            if key.endswith("Probe") and port["name"] == probe["httpGet"]["port"]
        ],
    )


def _mount(spec, pod, objects, plan, folder):
    volumes = {volume["name"]: volume for volume in pod["volumes"]}

    def as_files(kind, name):
        place = folder / "volumes" / name
        place.mkdir(parents=True, exist_ok=True)
        for key, text in _data(objects, kind, name).items():
            (place / key).write_text(text)
        return place

    for mount in pod["containers"][0]["volumeMounts"]:
        target = mount["mountPath"]
        match volumes.get(mount["name"]):
            case None:  # from a StatefulSet's claim template
                spec.writable[target] = plan.volume(folder, f"{mount['name']}-{spec.hostname}")
            case {"persistentVolumeClaim": {"claimName": claim}}:
                spec.writable[target] = plan.volume(folder, claim)
            case {"configMap": {"name": name}}:
                spec.read_only[target] = as_files("ConfigMap", name)
            case {"secret": {"secretName": name}}:
                spec.read_only[target] = as_files("Secret", name)
            case {"emptyDir": _}:
                spec.tmpfs.append(target)
            case other:
                raise ValueError(f"Cannot stand in for the volume {other}.")
