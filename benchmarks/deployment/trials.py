"""Runs the deployments for real: compose, the Helm chart, and a run folder on S3.

    python benchmarks/deployment/trials.py [compose] [chart] [storage]

It uses Docker or a cluster if this machine itself runs one, and otherwise a guest under QEMU.
docs/deployment.md lists the programs that each needs.
"""

import argparse
import functools
import shutil
import subprocess
import time
import urllib.parse

import chart_trial
import compose_trial
from archives import build_images
from checks import add_work_option, fresh_folder
from guest import make_root
from images import add_build_options
from storage_trial import try_storage


def answer(*words):
    if not shutil.which(words[0]):
        return ""
    result = subprocess.run(words, text=True, capture_output=True, timeout=60)
    return "" if result.returncode else result.stdout


def has_engine():
    address = answer("docker", "context", "inspect", "--format={{.Endpoints.docker.Host}}")
    return address.startswith("unix:") and bool(answer("docker", "info"))


def has_cluster():
    """One elsewhere may be anyone's, so it is not even asked."""
    server = answer("kubectl", "config", "view", "--minify", "-ojsonpath={..cluster.server}")
    is_here = urllib.parse.urlparse(server).hostname in ("127.0.0.1", "::1", "localhost")
    return is_here and bool(answer("kubectl", "get", "nodes"))


def main():
    names = ("storage", "compose", "chart")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trials", nargs="*", metavar="TRIAL", help=", ".join(names))
    parser.add_argument("--guest", action="store_true", help="even if there is an engine")
    parser.add_argument("--no-build", action="store_true", help="keep the guest's last images")
    add_work_option(parser)
    add_build_options(parser)
    options = parser.parse_args()
    if unknown := set(options.trials) - set(names):
        parser.error(f"{min(unknown)!r} is none of {', '.join(names)}")
    options.work.mkdir(parents=True, exist_ok=True)

    @functools.cache
    def prepare_guest():
        make_root(options.work, options.mirror)
        if not options.no_build:
            build_images(options)

    engines = {
        "compose": (has_engine, compose_trial.on_own_engine, compose_trial.in_guest),
        "chart": (has_cluster, chart_trial.on_own_cluster, chart_trial.in_guest),
    }
    for name in options.trials or names:
        trial = try_storage
        if name in engines:
            is_here, trial, in_guest = engines[name]
            if options.guest or not is_here():
                prepare_guest()
                trial = in_guest
        print(f"{name}: {trial.__name__.replace('_', ' ')}", flush=True)
        started = time.monotonic()
        trial(options, fresh_folder(options.work / f"trial-{name}"))
        print(f"      {(time.monotonic() - started) / 60:.0f} minutes", flush=True)


if __name__ == "__main__":
    main()
