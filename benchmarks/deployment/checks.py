"""What the deployment checks share: verdicts, commands, and a copy of docker/ with secrets."""

import os
import shutil
import subprocess
from pathlib import Path

from ruamel.yaml import YAML

ROOT = Path(__file__).resolve().parents[2]


def add_work_option(parser):
    parser.add_argument(
        "--work",
        type=lambda text: Path(text).resolve(),
        default=ROOT / ".cache/deployment",
        help="for images, logs and runs",
    )


def check(holds, claim, detail=""):
    if not holds:
        raise SystemExit(f"FAIL  {claim}\n{detail}")
    print(f"ok    {claim}", flush=True)


def output(*words, **options):
    command = [str(word) for word in words]
    result = subprocess.run(command, text=True, capture_output=True, timeout=1800, **options)
    if result.returncode:
        raise SystemExit(f"FAIL  {' '.join(command)}\n{result.stdout}{result.stderr}")
    return result.stdout.strip()


def fresh_folder(path, owner=None):
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(parents=True)
    if owner:
        os.chown(path, owner, owner)
    return path


def copy_with_secrets(folder):
    """The user's own secrets are neither used nor replaced."""
    docker = folder / "docker"
    shutil.copytree(ROOT / "docker", docker, ignore=shutil.ignore_patterns("secrets", ".env"))
    output(docker / "make-secrets.sh")
    return docker


def load_yaml(text):
    return list(YAML(typ="safe", pure=True).load_all(text))
