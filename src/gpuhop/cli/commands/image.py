"""This module defines the commands `image init` and `image build`."""

import os

import click

from ... import backends
from ...features.image import engine, reference
from ...model import parsers
from ...ui import output
from ..arguments import Parsed, complete_from_config, json_option
from ..help import HelpOption


@click.group()
def image() -> None:
    """Build a container image for a target.

    \b
    Examples:
      gpuhop image init
      gpuhop image build --on stat --tag registry.example.edu/me/base:1
    """


@image.command(short_help="Write a starter Dockerfile.")
@click.argument("file", default="Dockerfile", type=click.Path(dir_okay=False))
def init(file: str) -> None:
    """Write a Dockerfile with CUDA, uv, sshd and rsync, and a user with your ids on the target.

    \b
    Examples:
      gpuhop image init
      gpuhop image init gpu.Dockerfile
    """
    from ...features.image.build import write_starter

    write_starter(file)
    output.say(f"wrote {file}. Add your packages to it, and then run `gpuhop image build`")


@image.command(short_help="Build, push, and make ready on a target.")
@click.argument("context", default=".", type=click.Path(exists=True, file_okay=False))
@click.option(
    "--tag",
    cls=HelpOption,
    former_names=["-t"],
    metavar="NAME",
    required=True,
    type=Parsed(reference.parse),
    help="The name in a registry to push it to.",
)
@click.option(
    "--dockerfile",
    "file",
    cls=HelpOption,
    former_names=["-f", "--file"],
    type=click.Path(exists=True, dir_okay=False),
    help="In place of CONTEXT/Dockerfile.",
)
@click.option("--on", metavar="TARGET", help="Where it will run.", shell_complete=complete_from_config("targets"))
@click.option(
    "--build-arg", metavar="NAME=VALUE", multiple=True, type=Parsed(parsers.assignment), help="A value for an ARG."
)
@click.option(
    "--platform", metavar="PLATFORM", type=Parsed(engine.parse_architecture), help="In place of the target's own."
)
@click.option("--engine", "wanted", type=click.Choice(engine.NAMES), help="The default is the first that works.")
@json_option
def build(
    context: str,
    tag: str,
    file: str | None,
    on: str | None,
    build_arg: tuple[tuple[str, str], ...],
    platform: str | None,
    wanted: str | None,
    as_json: bool,
) -> None:
    """Build the Dockerfile in CONTEXT with the UID, GID and architecture that you have on the target, push it, and
    leave it ready there. Prints the --image to use.

    \b
    Examples:
      gpuhop image build --on stat --tag registry.example.edu/me/base:1
      gpuhop run --on stat --image "$(gpuhop image build --on stat --tag me/base)" -- uv run train.py
    """
    from ...features.image import build

    loaded = backends.load_config()
    chosen = on or loaded.defaults.get("on")
    target, context = loaded.target(chosen or "local"), os.path.abspath(context)
    file = os.path.abspath(file or build.find_dockerfile(context))
    recipe = build.Recipe(tag, file, context, dict(build_arg), platform)
    built = build.build(engine.Engine.find(wanted, output.write_error), recipe, target, is_chosen=bool(chosen))
    if as_json:
        output.show_json(built._asdict())
    else:
        output.show([built.image])
