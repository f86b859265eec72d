"""How a peer's processes report to the harness. It runs in the peers' environments."""

import json
from pathlib import Path


def report(recipe, **values):
    """Appends one line in one write, so that several processes can share the file."""
    with Path(recipe["reports"]).open("a") as file:
        file.write(json.dumps(values) + "\n")


def report_parameters(recipe, network):
    report(recipe, parameters=sum(weight.numel() for weight in network.parameters()))
