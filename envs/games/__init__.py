"""PettingZoo's games of several agents, parallel and turn-based, behind one interface."""
