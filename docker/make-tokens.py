"""Puts a random token into each folder that it is given, unless one is there."""

import secrets
import sys
from pathlib import Path

for folder in map(Path, sys.argv[1:]):
    if not (folder / "token").exists():
        new = folder / "token.partial"
        new.touch(0o600)
        new.write_text(secrets.token_hex(24))
        new.rename(folder / "token")
