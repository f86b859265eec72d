import inspect
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from support import ROOT

import headrace.client as sdk

PARTS = (
    "actor",
    "api",
    "cli",
    "client",
    "core",
    "envs",
    "learner",
    "offline",
    "policy",
    "proto",
    "replay",
)


def test_the_wheel_holds_every_module_and_preset_and_nothing_else(tmp_path):
    source = tmp_path / "source"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs", "node_*")
    shutil.copytree(ROOT, source, ignore=ignored)
    build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*build, "-w", tmp_path, source], check=True, timeout=100)
    (wheel,) = tmp_path.glob("*.whl")
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = (path for part in PARTS for path in (source / part).rglob("*") if path.is_file())
    assert held == {f"headrace/{f.relative_to(source)}" for f in files if f.suffix != ".sh"}


def test_the_sdk_the_server_and_the_launcher_do_not_import_torch():
    modules = (
        "headrace.client, headrace.replay.server, headrace.cli.commands, headrace.cli.launcher"
    )
    check = f"import sys, {modules}; print({{'torch', 'gymnasium'}} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-P", "-c", check], timeout=60) == b"set()\n"


def test_help_and_status_do_not_import_torch(headrace, serve):
    for arguments in (["--help"], ["train", "--help"], ["status", "--replay", serve().address]):
        program = headrace(*arguments, PYTHONPROFILEIMPORTTIME="1")
        assert program.wait() == 0
        imported = set(re.findall(r"^import time:.*\| +(\w+)", program.output, re.MULTILINE))
        assert "headrace" in imported
        assert "torch" not in imported


@pytest.mark.parametrize("name", ["Client", "Writer", "StepWriter", "Batches"])
def test_the_blocking_and_asyncio_classes_have_the_same_methods(name):
    def methods(kind):
        return {
            method: list(inspect.signature(function).parameters.values())
            for method, function in inspect.getmembers(kind, inspect.isfunction)
            if not method.startswith("_")
        }

    assert methods(getattr(sdk, name)) == methods(getattr(sdk, f"Async{name}"))
