"""The images that a guest needs, as archives. It has no network, so they are built outside it."""

import shutil
from pathlib import Path

from checks import output
from images import build, buildah, make_base, torch_arguments


def build_images(options):
    """Without Procgen, which CartPole does not need."""
    make_base(options.work, options.mirror)
    for target in ("replay", "actor", "cpu"):
        extras = ("EXTRAS=train,s3", "ACTOR_EXTRAS=actor")
        build(options.work, target, *extras, *torch_arguments(options))


def stand_in(work, name, start, entrypoint, program=None):
    """For an image that would be pulled from a registry."""
    if f"localhost/{name}" in output(*buildah(work, "images")):
        return
    container = output(*buildah(work, "from", "--pull-never", start))
    if program:
        output(*buildah(work, "copy", container, Path(shutil.which(program)), f"/bin/{program}"))
    output(*buildah(work, "config", f"--entrypoint={entrypoint}", "--cmd=", container))
    output(*buildah(work, "commit", "--rm", container, name))


def archive(work, name):
    """In it, the image is localhost/headrace-NAME:dev. Its file's name follows the contents."""
    digest = output(*buildah(work, "images", "--quiet", f"localhost/{name}"))
    if not (path := work / "archives" / f"{name}-{digest}.tar").exists():
        path.parent.mkdir(exist_ok=True)
        for old in path.parent.glob(f"{name}-*"):
            old.unlink()
        new = path.with_suffix(".new")
        place = f"docker-archive:{new}:localhost/headrace-{name}:dev"
        output(*buildah(work, "push", "--quiet", f"localhost/{name}", place))
        new.rename(path)
    return path
