"""What Headrace takes each game of PettingZoo and MPE2 for, beside what the game's docs say.

    pip install "pettingzoo[butterfly,classic,sisl]"
    python benchmarks/game_natures.py

It prints a line of JSON for each game, and exits with 1 if any disagrees. Games that cannot be
built, such as Atari's without their ROMs, are listed as skipped.
"""

import json
import sys
import warnings

import mpe2  # noqa: F401 (it registers its games)
import pettingzoo

from headrace.core.errors import HeadraceError
from headrace.core.spaces import EnvConfig
from headrace.envs.factory import find_spaces

DOCUMENTED = {
    "competitive": (
        *("chess", "connect_four", "go", "leduc_holdem", "rps", "texas_holdem"),
        *("texas_holdem_no_limit", "tictactoe"),
    ),
    # MPE2's docs call these adversarial: a mixture of cooperation and competition.
    "mixed": (
        *("simple_adversary", "simple_crypto", "simple_push", "simple_tag", "simple_world_comm"),
    ),
    "cooperative": (
        *("cooperative_pong", "knights_archers_zombies", "pistonball", "hanabi", "multiwalker"),
        *("pursuit", "collect_treasure", "simple", "simple_formation", "simple_line"),
        *("simple_reference", "simple_speaker_listener", "simple_spread"),
    ),
}


def main():
    warnings.simplefilter("ignore")
    documented = {game: nature for nature, games in DOCUMENTED.items() for game in games}
    disagreements = 0
    for game_id, spec in sorted(pettingzoo.aec_registry.items()):
        try:
            spaces = find_spaces(EnvConfig(id=f"pettingzoo:{game_id}"))
        except HeadraceError as error:
            print(json.dumps({"game": game_id, "skipped": str(error)[-120:]}), flush=True)
            continue
        docs = documented.get(spec.name)
        disagreements += docs not in (None, spaces.nature)
        row = {"game": game_id, "headrace": spaces.nature, "docs": docs, "teams": spaces.teams}
        print(json.dumps(row), flush=True)
    sys.exit(bool(disagreements))


if __name__ == "__main__":
    main()
