"""`seqmix run`."""

import os
import sys

import typer

import seqmix


def run(context: typer.Context) -> None:
    """Run `script.py` or `-m module`, with its arguments, on seqmix in place of flash-attn, fla and the others."""
    if not context.args:
        raise typer.BadParameter("name a script, or -m and a module")
    for package, action in seqmix.compat.install().items():
        typer.echo(f"seqmix: {package}: {action}", err=True)
    os.execv(sys.executable, [sys.executable, *context.args])
