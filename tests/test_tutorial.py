import re
import shlex
import shutil
import sys

import pytest
from support import HEADRACE, ROOT


@pytest.mark.timeout(600)
@pytest.mark.parametrize("is_whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_tutorials_commands_run(launch, tmp_path, is_whole):
    """The quick way leaves out the sweep, which tests/launch/test_sweep.py covers."""
    page = (ROOT / "docs/tutorial.md").read_text()
    shutil.copy(ROOT / "examples/shop.py", tmp_path)
    for name, text in re.findall(r"as `(\S+)`:\n\n```\w+\n(.*?)```", page, re.S):
        (tmp_path / name).write_text(text)
    outputs = []
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.S)).splitlines():
        program, *arguments = shlex.split(line)
        if is_whole or arguments[0] != "sweep":
            command = {"headrace": HEADRACE, "python": [sys.executable]}[program]
            process = launch(*command, *arguments)
            assert process.wait(400) == 0, process.output
            outputs.append(process.output)
    assert 0.5 < float(re.search(r"service_level: (\S+)", outputs[2])[1]) <= 1
    orders = [int(order) for order in outputs[-1].split()[-7:]]
    assert 2 <= sum(orders) / 7 <= 7  # about the demand
