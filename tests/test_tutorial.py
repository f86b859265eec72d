"""The code of the quick start, the tutorial and the guides does what the pages say."""

import re
import shlex
import sys
from types import SimpleNamespace

import pytest
from support import ROOT

pytestmark = pytest.mark.processes

SAVED_FILE = re.compile(r"as\s`(\S+)`:\n\n```\w+\n(.*?)```", re.S)


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Runs a page's Python as one script, and returns its variables.

    `until` names a heading to stop at, and `steps` replaces the length of each run.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def follow(name, until=None, steps=None):
        page = (ROOT / name).read_text()
        page = page[: page.index(f"\n## {until}\n")] if until else page
        page = re.sub(r"\bsteps=[\d_]+", f"steps={steps}", page) if steps else page
        for file, text in SAVED_FILE.findall(page):
            (tmp_path / file).write_text(text)
        variables = {"__name__": "__main__"}
        exec(
            "\n".join(re.findall(r"```python\n(.*?)```", SAVED_FILE.sub("", page), re.S)), variables
        )
        return SimpleNamespace(**variables)

    yield follow
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.mark.slow
def test_the_quick_start_balances_the_pole(follow, capsys):
    follow("README.md")
    *_, mean_return, action = capsys.readouterr().out.split()
    assert float(mean_return) > 200  # random play has 22
    assert action == "1"


def test_the_tutorial_runs_briefly(follow):
    page = follow("docs/tutorial.md", until="Improve it", steps=10_000)
    assert page.row["mean_return"] > 0  # random orders lose over 100
    assert 0 < page.result.info["service_level"] <= 1
    assert page.orders.shape == (7,)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_whole_tutorial_gives_what_it_promises(follow, headrace):
    page = follow("docs/tutorial.md")
    assert page.result.mean_return > 73  # more than any fixed order makes
    assert page.orders[5:].mean() > page.orders[:4].mean()
    assert page.after.mean_return > page.before.mean_return
    assert page.found.best.settings == {"algorithm.gamma": 0.5}
    assert list(page.exported_orders) == list(page.run.policy().act_batch(page.empty_shelves))
    (line,) = re.findall(r"```sh\nheadrace (.*)\n```", (ROOT / "docs/tutorial.md").read_text())
    command = headrace(*shlex.split(line))
    assert command.wait() == 0, command.output


@pytest.mark.slow
def test_the_batched_guides_points_reach_the_origin(follow):
    page = follow("docs/batched.md")
    assert page.result.info["success"] > 0.9
    assert page.run.metrics[0]["steps"] == 256 * 16  # one trajectory from every copy


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_what_users_bring_from_other_libraries_learns(follow):
    page = follow("docs/stable-baselines3.md")
    assert page.run.evaluate().mean_return > -400  # random play has -1,200
    assert page.tuned.evaluate().mean_return > 200
