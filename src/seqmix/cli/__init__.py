"""The `seqmix` command."""

import typer

from seqmix.cli.bench import bench
from seqmix.cli.check import check
from seqmix.cli.run import run

app = typer.Typer(help="Check and time seqmix, or run a program on it.", no_args_is_help=True, add_completion=False)
app.command()(check)
app.command()(bench)
# Everything from the script's name on is the script's.
app.command(
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True, "allow_interspersed_args": False}
)(run)
