"""These MkDocs hooks lay the site out like the repository, and generate the reference's tables.

A page asks for a table with a comment on a line of its own, such as `<!-- generated: commands -->`.
"""

import ast
import functools
import inspect
import itertools
import json
import logging
import re
import textwrap
import typing
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import typer.main
from gymnasium.spaces import Box, Discrete
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from pydantic import BaseModel, ByteSize
from pydantic_core import to_jsonable_python

from headrace.agents.config import Schedule
from headrace.agents.registry import BUILT_IN, built_in_config
from headrace.cli.commands import app
from headrace.core.errors import ConfigError, format_bytes
from headrace.core.foreign_settings import TRANSLATIONS
from headrace.core.settings import Raw, merge
from headrace.core.space_config import SpaceConfig
from headrace.envs.atari_env import AtariArgs
from headrace.envs.describe import describe
from headrace.envs.procgen import ProcgenArgs
from headrace.experiment.config import Experiment

ROOT = Path(__file__).resolve().parent.parent
log = logging.getLogger("mkdocs.hooks")

_MARKER = re.compile(r"^<!-- generated: (\w+) ?(\w*) -->$", re.MULTILINE)
_LINK_OUT_OF_DOCS = re.compile(r"\]\((?:\.\./)+([\w./-]+)")
_OTHER_GROUPS = {
    "schedule": ("", Schedule),
    "space": ("", SpaceConfig),
    "procgen": ("env.args.", ProcgenArgs),
    "atari": ("env.args.", AtariArgs),
}
_OBSERVATIONS = {
    "vectors": Box(-1, 1, (4,)),
    "grids": Box(0, 1, (8, 8, 2), np.uint8),
    "images": Box(0, 255, (64, 64, 3), np.uint8),
}
_ACTIONS = {"discrete": Discrete(2), "continuous": Box(-1, 1, (1,))}


def on_startup(**_: Any) -> None:
    """Links each package under a folder `headrace`, since the checkout may have any name."""
    folder = ROOT / ".cache/manual/headrace"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "__init__.py").touch()
    for package in (path.parent for path in ROOT.glob("*/__init__.py")):
        (folder / package.name).unlink(missing_ok=True)
        (folder / package.name).symlink_to(package)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Gives each file its path in the repository, so that the same links work in both places.

    The README becomes the home page, and the source files that pages link to are added as text.
    """
    own = [file for file in files if file.src_dir == config.docs_dir]
    paths = {"README.md", "CHANGELOG.md", "LICENSE"}
    for file in own:
        files.remove(file)
        if file.inclusion.is_included():
            paths.add(f"docs/{file.src_uri}")
        if file.is_documentation_page():
            paths.update(_LINK_OUT_OF_DOCS.findall(file.content_string))
    for page in ("README.md", "CHANGELOG.md"):
        paths.update(re.findall(r"\]\(([\w./-]+)\)", (ROOT / page).read_text()))
    for path in sorted(path for path in paths if (ROOT / path).is_file()):
        file = File(path, str(ROOT), config.site_dir, False, inclusion=InclusionLevel.INCLUDED)
        if not path.endswith((".md", ".png", ".css", ".ipynb")):
            file.dest_uri += ".txt"  # a browser then shows it, and does not download it
        files.append(file)
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Replaces each marker with what it asks for."""
    makers = {
        "settings": _settings,
        "defaults": _defaults,
        "translations": _translations,
        "commands": _commands,
    }
    return _MARKER.sub(lambda marker: makers[marker[1]](*filter(None, [marker[2]])), markdown)


def _settings(group: str = "") -> str:
    """Returns the table of a group's settings. With no group, it has those at the top level."""
    if group == "algorithm":
        rows = _algorithm_rows()
    elif group in _OTHER_GROUPS:
        rows = _rows(*_OTHER_GROUPS[group])
    elif group:
        (model,) = _models_in(Experiment.model_fields[group].annotation)
        rows = _rows(f"{group}.", model)
    else:
        rows = (row for row in _rows("", Experiment) if "." not in row[0].replace("[].", ""))
    return _table(("key", "default", "meaning"), ((f"`{key}`", *rest) for key, *rest in rows))


def _rows(prefix: str, model: type[BaseModel]) -> Iterator[tuple[str, str, str]]:
    """Yields the key, default and meaning of each setting, including those of nested groups."""
    for name, field in model.model_fields.items():
        key = prefix + name
        inner = [
            each for each in _models_in(field.annotation) if each not in (Schedule, SpaceConfig)
        ]
        container = typing.get_origin(field.annotation)
        if inner and container not in (tuple, dict):
            yield from _rows(f"{key}.", inner[0])
            continue
        meaning = _docstring(model, name)
        if not meaning:
            log.warning(f"The setting {key} needs a docstring, in {model.__name__}.")
        if len(choices := _choices_in(field.annotation)) > 1:
            meaning += f" The choices are {', '.join(f'`{choice}`' for choice in choices)}."
        if Schedule in _models_in(field.annotation):
            meaning += " It takes a number or a [schedule](#schedules)."
        default = (
            "" if field.is_required() else _format(field.get_default(call_default_factory=True))
        )
        yield key, default, meaning
        if inner and container is tuple:
            yield from _rows(f"{key}[].", inner[0])


def _algorithm_rows() -> Iterator[tuple[str, str, str]]:
    """Yields each setting that any built-in agent has, and says where the agents differ."""
    defaults: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    meanings: dict[str, str] = {}
    for agent in BUILT_IN:
        for key, default, meaning in _rows("algorithm.", built_in_config(agent)):
            defaults[key][default].append(agent)
            meanings.setdefault(key, meaning)
    for key, by_default in defaults.items():
        agents = sorted(itertools.chain(*by_default.values()))
        only = f"**Only {', '.join(agents)}.** " if len(agents) < len(BUILT_IN) else ""
        each = (f"{default} ({', '.join(names)})" for default, names in by_default.items())
        yield key, "<br>".join(each if len(by_default) > 1 else by_default), only + meanings[key]


def _models_in(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for part in typing.get_args(annotation) for model in _models_in(part)]


def _choices_in(annotation: Any) -> list[Any]:
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for part in typing.get_args(annotation) for choice in _choices_in(part)]


def _docstring(model: type[BaseModel], name: str) -> str:
    """Returns a field's docstring as one line, from the most basic class that has one."""
    declaring = [base for base in model.__mro__ if name in inspect.get_annotations(base)]
    for base in reversed(declaring):
        if found := _attribute_docstrings(base).get(name):
            return " ".join(found.split())
    return ""


@functools.cache
def _attribute_docstrings(model: type) -> dict[str, str]:
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(model))).body
    found = {}
    for pair in itertools.pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = text
    return found


def _defaults() -> str:
    """Returns a table for each agent, of the defaults that it chooses for each kind of task."""
    agents_by_table = defaultdict(list)
    for agent in BUILT_IN:
        config = built_in_config(agent)
        tasks: dict[str, dict[str, str]] = {}
        for (seen, observations), (done, actions) in itertools.product(
            _OBSERVATIONS.items(), _ACTIONS.items()
        ):
            spaces = describe(observations, actions, action_masks=False)
            try:
                config(type=agent).check(spaces, Experiment.model_fields["network"].default)
            except ConfigError:
                continue
            chosen = merge({"replay": config.table}, config.defaults(spaces))
            tasks[f"{seen},<br>{done}"] = dict(_flatten(chosen))
        keys = sorted(set(itertools.chain(*tasks.values())))
        rows = ([f"`{key}`", *(task.get(key, "") for task in tasks.values())] for key in keys)
        agents_by_table[_table(["key", *tasks], rows)].append(f"`{agent}`")
    sections = (f"### {', '.join(agents)}\n\n{table}" for table, agents in agents_by_table.items())
    return "\n\n".join(sections)


def _flatten(settings: Raw, prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, _format(value) or "`null`"


def _translations() -> str:
    rows = (
        (", ".join(f"`{name}`" for name in names), f"`{setting}`" if setting else "", note)
        for names, setting, note in TRANSLATIONS
    )
    return _table(("theirs", "Headrace's", "note"), rows)


def _commands() -> str:
    """Returns a section for each command, with its usage and its flags."""
    sections = []
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [each.metavar for each in command.params if not each.opts[0].startswith("-")]
        rows = []
        for each in command.params:
            flag = each.opts[0] if each.opts[0].startswith("-") else ""
            usage = " ".join(filter(None, [flag, each.metavar])).replace("|", " or ")
            default = "required" if each.required else _format(each.default or None)
            rows.append((f"`{' '.join(usage.split())}`", default, each.help or ""))
        sections += [
            f"## `headrace {name}`",
            inspect.cleandoc(command.help),
            f"```\n{' '.join(['headrace', name, *arguments, '[FLAGS]'])}\n```",
            _table(("argument or flag", "default", "meaning"), rows),
        ]
    return "\n\n".join(sections)


def _format(value: Any) -> str:
    """Returns a value as a user would write it in YAML, or "" for one that is unset or empty."""
    if isinstance(value, ByteSize):
        return f"`{format_bytes(value).replace(' ', '')}`"
    plain = to_jsonable_python(value)
    if isinstance(value, Schedule) and value.end is not None:
        plain = {key: each for key, each in plain.items() if key in value.model_fields_set}
    if plain in (None, [], {}):
        return ""
    return "`{}`".format(json.dumps(plain).replace('"', ""))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
