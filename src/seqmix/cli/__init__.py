"""The `seqmix` command."""

import typer

from seqmix.cli.bench import bench
from seqmix.cli.check import check

app = typer.Typer(help="Check and time seqmix on this machine.", no_args_is_help=True, add_completion=False)
app.command()(check)
app.command()(bench)
