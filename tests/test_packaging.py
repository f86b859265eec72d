import inspect
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from support import ROOT

import headrace.client as sdk


@pytest.mark.processes
def test_the_wheel_holds_every_module_and_preset_and_nothing_else(tmp_path):
    source = tmp_path / "source"
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "-z"]
    files = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")[:-1]
    for name in files:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    shutil.copytree(ROOT / "tests/formats/run-1", source / "runs/a-users-run")
    build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*build, "-w", tmp_path, source], check=True, timeout=100)
    (wheel,) = tmp_path.glob("*.whl")
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    parts = tuple(f"{path.parent.name}/" for path in ROOT.glob("*/__init__.py"))
    assert held == {f"headrace/{f}" for f in files if f.startswith(parts) and f[-3:] != ".sh"}


@pytest.mark.processes
def test_the_sdk_the_server_the_launcher_and_a_feeder_do_not_import_torch():
    parts = ("client", "replay.server", "cli.commands", "launch.launcher", "actor.feeder")
    modules = ", ".join(f"headrace.{part}" for part in parts)
    check = f"import sys, {modules}; print({{'torch', 'gymnasium'}} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-P", "-c", check], timeout=60) == b"set()\n"


def test_help_and_status_do_not_import_torch(headrace, serve):
    for arguments in (["--help"], ["train", "--help"], ["status", "--replay", serve().address]):
        program = headrace(*arguments, PYTHONPROFILEIMPORTTIME="1")
        assert program.wait() == 0
        imported = set(re.findall(r"^import time:.*\| +(\w+)", program.output, re.MULTILINE))
        assert "headrace" in imported
        assert "torch" not in imported


@pytest.mark.parametrize("name", ["Client", "Writer", "StepWriter", "Batches", "PolicyClient"])
def test_the_blocking_and_asyncio_classes_have_the_same_methods(name):
    def methods(kind):
        return {
            method: list(inspect.signature(function).parameters.values())
            for method, function in inspect.getmembers(kind, inspect.isfunction)
            if not method.startswith("_")
        }

    assert methods(getattr(sdk, name)) == methods(getattr(sdk, f"Async{name}"))


def test_the_version_is_printed(headrace):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    program = headrace("--version")
    assert (program.wait(), program.output) == (0, f"headrace {version}\n")
