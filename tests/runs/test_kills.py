"""After a kill at any file operation, the newest checkpoint opens and the user's files remain."""

import sys

import pytest
from support import ROOT


@pytest.mark.parametrize(
    ("scene", "fewest_kills"),
    [
        ("save", 20),
        ("save again", 30),
        ("prune", 14),
        ("resume", 10),
        pytest.param("upload", 30, marks=pytest.mark.slow),
        pytest.param("upload again", 60, marks=pytest.mark.slow),
        pytest.param("resume from the only copy", 60, marks=pytest.mark.slow),
        pytest.param("resume after a takeover", 60, marks=pytest.mark.slow),
    ],
)
@pytest.mark.timeout(300)
def test_a_writer_is_killed_at_every_file_operation(scene, fewest_kills, launch, tmp_path):
    seed = len(scene)
    writer = launch(
        sys.executable, ROOT / "tests/killed_writer.py", scene, seed, XDG_CACHE_HOME=str(tmp_path)
    )
    assert writer.wait(280) == 0, writer.output
    assert int(writer.output) >= fewest_kills
