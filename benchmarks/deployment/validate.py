"""Has the real tools judge the compose files, the overlays and the Prometheus files.

Needs root, docker-compose, prometheus, promtool, kubectl, kube-apiserver, kube-controller-manager,
kube-scheduler and etcd. The cluster has no nodes: its pods are admitted and never run.
"""

import argparse
import itertools
import json

from checks import add_work_option, check, copy_with_secrets, fresh_folder, output
from cluster import start_control_plane
from hosts import network, wait_until
from plans import from_kubernetes


def validate_compose(docker):
    overrides = sorted(docker.glob("compose.*.yaml"))
    orders = [c for n in range(len(overrides) + 1) for c in itertools.combinations(overrides, n)]
    orders += [order[::-1] for order in orders if len(order) > 1]
    for chosen, profile in itertools.product(orders, ([], ["--profile=monitoring"])):
        files = [f"--file={file}" for file in (docker / "compose.yaml", *chosen)]
        output("docker-compose", *files, *profile, "config", "--quiet")
    check(overrides, f"compose accepts {2 * len(orders)} combinations of files, order and profile")


def validate_prometheus(monitoring, folder):
    output("promtool", "check", "config", monitoring / "prometheus.yaml")
    output("promtool", "test", "rules", monitoring / "rules.test.yaml")
    print("ok    promtool accepts the configuration and the rules, which pass their tests")
    # Debian's promtool is built without Kubernetes discovery, so the server judges this one.
    with network() as lan, (folder / "prometheus.log").open("w") as log:
        host, config = lan.add("prometheus"), monitoring / "prometheus-kubernetes.yaml"
        server = host.start("prometheus", f"--config.file={config}", cwd=folder, stderr=log)
        wait_until(lambda: server.poll() or host.get(host.address, 9090, "/-/ready"), "Prometheus")
        check(server.poll() is None, f"Prometheus loads {config.name}", log.name)


def validate_overlay(overlay, folder):
    with network() as lan:
        kubectl = start_control_plane(host := lan.add("cluster"), folder, host.address)
        applied = kubectl("apply", "--validate=strict", "--warnings-as-errors", "-k", overlay)
        check(applied.returncode == 0, f"{overlay.name} applies with no warning", applied.stderr)
        planned = from_kubernetes(overlay, folder, folder).specs

        def pods():
            found = json.loads(kubectl("get", "pods", "--output=json").stdout)["items"]
            return len(found) == len(planned) and found

        names = {pod["spec"].get("hostname") for pod in wait_until(pods, "every pod", 300)} - {None}
        expected = {name for name in planned if not name.startswith("actor")}
        check(names == expected, f"its {len(planned)} pods are admitted, named as planned", names)
        refused = kubectl("run", "unconfined", "--image=headrace-cpu").stderr
        check('violates PodSecurity "restricted' in refused, "an unconfined pod is not", refused)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_work_option(parser)
    folder = fresh_folder(parser.parse_args().work / "validate")
    docker = copy_with_secrets(folder)
    validate_compose(docker)
    validate_prometheus(docker / "monitoring", folder)
    for overlay in sorted(docker.glob("kubernetes/overlays/*")):
        validate_overlay(overlay, fresh_folder(folder / overlay.name))


if __name__ == "__main__":
    main()
