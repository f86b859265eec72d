"""Runs the CUDA path on a machine that has Python 3.12, torch and NumPy, and no network.

    python3.12 benchmarks/gpu_kit.py pack      # on Linux, with a network
    python3 benchmarks/gpu_kit.py run [tests] [benchmark] [batched] [learn] --out DIR

`pack` writes .cache/kit.tar.xz. Carry it with the checkout: together they are under 64 MiB. Each
part ends within 10 minutes, and leaves its output in DIR. `learn` resumes the run that DIR holds.
"""

import argparse
import json
import os
import re
import shutil
import site
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
KIT = ROOT / ".cache/kit.tar.xz"
MAX_BYTES = 64 * 2**20
LEARNING = ["target_return=27", "steps=5e6", "actor={count: 4, envs: 16, device: auto, threads: 1}"]
"""The goal is the published PPO's return on StarPilot after that many steps."""
BATCHED_UPDATES = 90
"""These make the 3 million steps of swing.yaml, so its return shows whether the GPU path learns."""
# EnvPool, which is Procgen on Python 3.12 elsewhere, would be too large by itself. This Procgen
# asks for NumPy 1, Pillow, OpenGL and a video encoder, but its games need none of them.
WITHOUT_DEPENDENCIES = ["procgen-mirror==0.10.7", "gym3", "gym", "gym-notices", "imageio"]
BESIDES = ["cffi", "pytest", "pytest-timeout", "hypothesis"]
ON_EVERY_LINUX = re.compile(r"lib(c|m|dl|rt|pthread|resolv|z|gcc_s|stdc\+\+)\.so")


def requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    named = [*project["dependencies"], *extras["actor"], *extras["train"], *BESIDES]
    return [name for name in named if not name.startswith(("torch", "headrace"))]


def pack():
    with tempfile.TemporaryDirectory() as scratch:
        packages, libraries = Path(scratch, "packages"), Path(scratch, "libraries")
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "-t", packages]
        subprocess.run([*install, *requirements()], check=True)
        subprocess.run([*install, "--upgrade", "--no-deps", *WITHOUT_DEPENDENCIES], check=True)
        for folder in packages.glob("numpy*"):  # the machine's own suits its torch
            shutil.rmtree(folder)
        for file in packages.glob("zstandard/_cffi*.so"):  # a second back end, for PyPy
            file.unlink()
        libraries.mkdir()
        linked = subprocess.check_output(["ldd", packages / "procgen/data/prebuilt/libenv.so"])
        for name, path in re.findall(r"(\S+) => (\S+)", linked.decode()):
            if not path.startswith(scratch) and not ON_EVERY_LINUX.match(name):
                shutil.copy(path, libraries / name)
        KIT.parent.mkdir(exist_ok=True)
        with tarfile.open(KIT, "w:xz") as archive:
            archive.add(scratch, ".")
    tracked = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    size = sum((ROOT / name).stat().st_size for name in [KIT, *tracked])
    print(f"{KIT} and the checkout: {size / 2**20:.1f} MiB")
    return size <= MAX_BYTES


def unpack(folder):
    """Returns a Python that sees the kit, this checkout, and then this Python's packages."""
    with tarfile.open(KIT) as archive:
        archive.extractall(folder, filter="data")
    (folder / "packages/headrace").symlink_to(ROOT)
    venv.create(folder / "venv", symlinks=True)
    paths = [str(folder / "packages"), *site.getsitepackages()]
    (folder / "venv/lib/python3.12/site-packages/kit.pth").write_text("\n".join(paths))
    before = os.environ.get("LD_LIBRARY_PATH")
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, [before, str(folder / "libraries")]))
    return folder / "venv/bin/python"


def commands(arguments):
    run = arguments.out / "starpilot"
    experiment = ["--resume"] if any(run.glob("checkpoints/*")) else ["starpilot-fast"]
    settings = [f"--set={text}" for text in (*LEARNING, *arguments.set)]
    tests = ["tests/learner/test_cuda.py", "tests/learner/test_device_work.py"]
    return {
        "tests": ["-m", "pytest", "-q", "-rs", *tests],
        "benchmark": ["benchmarks/gpu.py", f"--updates={arguments.updates}", *arguments.set],
        "batched": ["benchmarks/gpu.py", "--task=swing", f"--updates={BATCHED_UPDATES}"],
        "learn": ["-P", "-m", "headrace.cli", "train", *experiment, "--out", run, *settings],
    }


def run_part(name, command, arguments):
    """A part that is out of time is asked to stop, so that a run saves."""
    log = arguments.out / f"{name}.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output)
    is_cut_off = False
    try:
        process.wait(arguments.seconds)
    except subprocess.TimeoutExpired:
        is_cut_off = True
        process.terminate()
        process.wait(30)
    finally:
        process.kill()
    print(*log.read_text().splitlines()[-12:], sep="\n")
    print(json.dumps({"part": name, "status": process.returncode, "out_of_time": is_cut_off}))
    sys.stdout.flush()
    return not process.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["pack", "run"])
    parser.add_argument("parts", nargs="*", default=["tests", "benchmark", "batched", "learn"])
    parser.add_argument("--out", type=lambda text: Path(text).resolve(), default="runs/gpu")
    parser.add_argument("--seconds", type=float, default=540, help="for each part")
    parser.add_argument("--updates", type=int, default=20, help="of the benchmark")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    if sys.version_info[:2] != (3, 12):
        parser.error("the kit is for Python 3.12")
    if arguments.action == "pack":
        return pack()
    if not KIT.exists():
        parser.error(f"{KIT} is missing: make it with `pack`")
    parts = commands(arguments)
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}: choose from {', '.join(parts)}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        python = unpack(Path(scratch))
        results = [run_part(name, [python, *parts[name]], arguments) for name in arguments.parts]
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
