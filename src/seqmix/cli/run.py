"""`seqmix run`."""

import os
import shutil
import sys
from typing import Annotated

import typer

import seqmix


def run(
    context: typer.Context,
    without: Annotated[
        list[str] | None,
        typer.Option(metavar="PACKAGE", help="Leave this package alone, such as flash_attn. Repeatable."),
    ] = None,
) -> None:
    """Run `script.py`, `-m module` or a command, with its arguments, on seqmix in place of flash-attn and the rest."""
    if not context.args:
        raise typer.BadParameter("name a script, a command, or -m and a module")
    command = _command(*context.args)
    try:
        report = seqmix.compat.install(without=[name for names in without or () for name in names.split(",")])
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
    for package, action in report.items():
        typer.echo(f"seqmix: {package}: {action}", err=True)
    os.execv(command[0], command)


def _command(first: str, *rest: str) -> list[str]:
    """Commands of this environment come first, as it need not be activated."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    if first.startswith("-") or first.endswith(".py") or (os.path.isfile(first) and not _is_program(first)):
        return [sys.executable, first, *rest]
    if found := first if os.path.isfile(first) else shutil.which(first, path=path):
        return [found, *rest]
    if not os.path.exists(first):
        raise typer.BadParameter(f"there is no script or command named {first!r}")
    return [sys.executable, first, *rest]  # a folder with a __main__.py


def _is_program(path: str) -> bool:
    """A binary, or a script in another language. Python's own run in this environment."""
    if not os.access(path, os.X_OK):
        return False
    with open(path, "rb") as file:
        start = file.readline(200)
    return start.startswith(b"\x7fELF") or (start.startswith(b"#!") and b"python" not in start)
