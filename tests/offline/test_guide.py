"""Follows the guide in docs/datasets.md, step by step."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_guide_leads_from_a_log_to_a_policy_that_beats_its_controller(headrace, tmp_path):
    guide = (ROOT / "docs/datasets.md").read_text().split("\n## ")[1]
    shutil.copy(ROOT / "examples/tank.py", tmp_path)
    printed = ""
    for language, code in re.findall(r"```(\w*)\n(.*?)```", guide, re.S):
        program, *words = shlex.split(code) if language == "sh" else ("python", "-c", code)
        if language == "yaml":
            (tmp_path / "tank.yaml").write_text(code)
        elif program == "headrace":
            run = headrace(*words)
            assert run.wait(400) == 0, run.output
        elif language:
            printed = subprocess.check_output([sys.executable, *words], cwd=tmp_path, text=True)
    controller, clone, better = map(float, printed.split())
    assert clone == pytest.approx(controller, rel=0.05)
    assert better > 0.7 * controller
