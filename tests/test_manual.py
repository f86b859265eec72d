"""The generated reference is complete. `make docs` checks the rest of the site."""

import re
import runpy

import pytest
from support import ROOT

from headrace.agents.registry import BUILT_IN
from headrace.core.settings import setting_names
from headrace.experiment.config import config_class, experiment_class


@pytest.fixture(scope="module")
def render():
    fill_in = runpy.run_path(ROOT / "docs/hooks.py")["on_page_markdown"]
    return lambda name: fill_in((ROOT / f"docs/reference/{name}.md").read_text())


def test_the_reference_lists_every_setting(render):
    tables = render("settings").partition("## Defaults by task")[0]
    listed = set(re.findall(r"^\| `([\w.]+)` \|", tables, re.MULTILINE))
    classes = (experiment_class(config_class(agent)) for agent in BUILT_IN)
    names = {name for each in classes for name in setting_names(each)}
    settings = {name for name in names if not any(other.startswith(f"{name}.") for other in names)}
    of_schedules = {name for name in settings if name.rpartition(".")[0] in listed}
    assert settings - of_schedules - listed == set()
    assert {name.rpartition(".")[2] for name in of_schedules} <= listed


def test_the_reference_shows_defaults_as_they_are_written(render):
    page = render("settings")
    assert "| `replay.max_bytes` | `256MB` | The table holds" in page
    assert "| `algorithm.tau` | `0.04` | **Only sac.** The target critics" in page
    assert "| `algorithm.learning_rate` | `{start: 0.001, end: 0.0}` |" in page


def test_the_reference_has_each_commands_flags(render):
    sections = dict(
        re.findall(r"^## `headrace (\w+)`\n(.*?)(?=^## |\Z)", render("commands"), re.S | re.M)
    )
    assert "| `--episodes N` | `20` |" in sections["eval"]
    assert "| `--onnx FILE` | required |" in sections["export"]
