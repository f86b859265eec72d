"""The code of the quick start, the tutorial and the guides does what the pages say."""

import re
import shlex
import sys

import pytest
from support import HEADRACE, ROOT

SAVED_FILE = re.compile(r"as\s`(\S+)`:\n\n```\w+\n(.*?)```", re.S)


@pytest.fixture
def follow(launch, tmp_path):
    """Runs a page's Python as one script, up to the heading `until`, and then the `checks`."""

    def follow(name, checks, until=None):
        page = (ROOT / name).read_text()
        page = page[: page.index(f"\n## {until}\n")] if until else page
        for file, text in SAVED_FILE.findall(page):
            (tmp_path / file).write_text(text)
        blocks = re.findall(r"```python\n(.*?)```", SAVED_FILE.sub("", page), re.S)
        (tmp_path / "page.py").write_text("\n".join([*blocks, *checks]))
        script = launch(sys.executable, "page.py")
        assert script.wait(500) == 0, script.output
        return script.output

    return follow


def test_the_quick_start_balances_the_pole(follow):
    *_, mean_return, action = follow("README.md", []).split()
    assert float(mean_return) > 200  # random play has 22
    assert action == "1"


def test_the_tutorial_trains_a_shop(follow):
    checks = [
        "assert result.mean_return > 72, result  # more than any fixed order makes",
        "assert 0.5 < result.info['service_level'] <= 1",
        "assert orders[5:].mean() > orders[:4].mean(), orders",
    ]
    follow("docs/tutorial.md", checks, until="Improve it")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_whole_tutorial_runs(follow, launch):
    checks = [
        "assert after.mean_return > before.mean_return, (before, after)",
        "assert [len(each.scores) for each in found.results] == [3, 3]",
        "assert list(exported_orders) == list(run.policy().act_batch(empty_shelves))",
    ]
    follow("docs/tutorial.md", checks)
    (line,) = re.findall(r"```sh\nheadrace (.*)\n```", (ROOT / "docs/tutorial.md").read_text())
    command = launch(*HEADRACE, *shlex.split(line))
    assert command.wait() == 0, command.output


def test_the_batched_guides_points_reach_the_origin(follow):
    follow("docs/batched.md", ["assert result.info['success'] > 0.8, result.info"])


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_what_users_bring_from_other_libraries_learns(follow):
    checks = [
        "assert run.evaluate().mean_return > -700  # random play has -1,200",
        "assert tuned.evaluate().mean_return > 200",
    ]
    follow("docs/stable-baselines3.md", checks)
