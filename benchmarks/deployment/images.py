"""Builds the Dockerfile's targets with no engine, on a debootstrap base, and tries them.

Needs root, buildah, debootstrap and bubblewrap. The build uses this machine's trusted certificates
and its PIP_INDEX_URL and PIP_FIND_LINKS, if they are set.
"""

import argparse
import json
import os
import shutil
import subprocess
import time
from pathlib import Path

from checks import ROOT, add_work_option, check, fresh_folder, output
from containers import Container, Spec
from hosts import network, wait_until

TARGETS = ("replay", "actor", "cpu", "tensorboard")


def buildah(work, *words):
    storage = ["--root", work / "storage", "--runroot", work / "storage-run"]
    return ["buildah", *storage, "--storage-driver=overlay", *words]


def make_base(work, mirror):
    if "localhost/base" in output(*buildah(work, "images")):
        return
    root = fresh_folder(work / "debootstrap")
    output("debootstrap", "--variant=minbase", "bookworm", root, *filter(None, [mirror]))
    for package in root.glob("var/cache/apt/archives/*.deb"):
        package.unlink()
    shutil.rmtree(root / "var/lib/apt/lists")
    authorities = Path("usr/local/share/ca-certificates")
    if ("/" / authorities).exists():
        shutil.copytree("/" / authorities, root / authorities, dirs_exist_ok=True)
    container = output(*buildah(work, "from", "scratch"))
    output(*buildah(work, "add", container, root, "/"))
    pip = {name: os.environ.get(name) for name in ("PIP_INDEX_URL", "PIP_FIND_LINKS")}
    pip["PIP_CERT"] = "/etc/ssl/certs/ca-certificates.crt"
    settings = [f"--env={name}={value}" for name, value in pip.items() if value]
    output(*buildah(work, "config", *settings, container))
    output(*buildah(work, "commit", "--rm", container, "base"))
    shutil.rmtree(root)


def build(work, target, *arguments):
    flags = ["--isolation=chroot", "--layers", "--pull-never", f"--target={target}", f"-t={target}"]
    for argument in ("BASE=localhost/base", *arguments):
        flags.append(f"--build-arg={argument}")
    if Path(wheels := os.environ.get("PIP_FIND_LINKS", "")).is_absolute():
        flags.append(f"--volume={wheels}:{wheels}:ro")
    command = buildah(work, "build", *flags, "-f", ROOT / "docker/Dockerfile", ROOT)
    with (work / f"build-{target}.log").open("w") as log:
        result = subprocess.run(command, stdout=log, stderr=log, timeout=3600)
    check(result.returncode == 0, f"{target} builds ({log.name})")


def unpack(work, target):
    folder = fresh_folder(work / "images" / target)
    image = json.loads(output(*buildah(work, "inspect", "--type=image", target)))
    (folder / "config.json").write_text(json.dumps(image["OCIv1"]["config"]))
    container = output(*buildah(work, "from", "--pull-never", target))
    try:
        output("cp", "-a", output(*buildah(work, "mount", container)), folder / "root")
    finally:
        output(*buildah(work, "rm", container))
    print(f"      {target}: {output('du', '-s', '-BMB', folder).split()[0]} unpacked")


def try_images(work, lan):
    folder, host = fresh_folder(work / "entry-points"), lan.add("engine")
    runs = fresh_folder(folder / "runs", owner=10001)
    (folder / "hosts").write_text("127.0.0.1 localhost\n")

    def start(target, *args, **options):
        name = f"{target}-{len(list(folder.glob('*.log')))}"
        mounts = {"read_only": {"/etc/hosts": folder / "hosts"}, "writable": {"/runs": runs}}
        spec = Spec(work / "images" / target, name, args=list(args), **mounts, **options)
        spec.tmpfs = ["/tmp"]
        return Container(host, spec, folder)

    def run(target, *args, **options):
        container = start(target, *args, **options)
        return container.wait(300 if target == "cpu" else 30), container.log.read_text()

    for target in TARGETS:
        check(run(target, entrypoint=["id", "-u"]) == (0, "10001\n"), f"{target} is not root")
    for target in ("replay", "actor"):
        _, said = run(target, "-c", "import torch", entrypoint=["python"])
        check("No module named 'torch'" in said, f"{target} has no torch")
    status, said = run("replay")
    check(status == 2 and "token" in said, "replay refuses to start with no token")
    token = {"HEADRACE_TOKEN": "test", "HEADRACE_METRICS": "0.0.0.0:9400"}
    status, said = run("replay", env=token | {"HEADRACE_MAX_BYTES": "1GB"}, memory_limit=2**29)
    check(
        status == 2 and "limit" in said, f"replay refuses a budget over its limit: {said.strip()}"
    )

    def is_healthy():
        return run("replay", "/usr/local/bin/ready.py", entrypoint=["python"], env=token)[0] == 0

    check(not is_healthy(), "the health check fails with no server")
    server = start("replay", env=token, memory_limit=2**29)
    wait_until(is_healthy, "the health check")
    asked = time.monotonic()
    server.stop()
    check(
        server.wait() == 0, f"SIGTERM to process 1 ends replay in {time.monotonic() - asked:.1f} s"
    )

    for preset, flags in (("cartpole", []), ("starpilot-mini", ["--steps=4096"])):
        status, said = run("cpu", "train", preset, f"--out=/runs/{preset}", *flags)
        check(status == 0, f"cpu trains {preset} on a read-only root", said)
    summary = json.loads((runs / "cartpole/summary.json").read_text())
    check(summary["mean_return"] >= 475, f"CartPole's return is {summary['mean_return']:.0f}")

    board = start("tensorboard")
    wait_until(lambda: "cartpole" in (host.get(host.address, 6006, "/data/runs") or ""), "runs")
    board.stop()
    board.wait()
    check(not host.pids(), "TensorBoard lists the run, and nothing is left running")


def add_build_options(parser):
    parser.add_argument("--mirror", help="of Debian; by default debootstrap's own")
    parser.add_argument(
        "--torch", default="torch", help="a requirement, or a wheel in PIP_FIND_LINKS"
    )
    parser.add_argument("--torch-index", default="", help="an index that has that build")


def torch_arguments(options):
    return f"TORCH={options.torch}", f"TORCH_INDEX={options.torch_index}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_work_option(parser)
    add_build_options(parser)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    make_base(options.work, options.mirror)
    for target in TARGETS:
        build(options.work, target, *torch_arguments(options))
        unpack(options.work, target)
    with network() as lan:
        try_images(options.work, lan)


if __name__ == "__main__":
    main()
