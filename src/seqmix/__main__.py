"""`python -m seqmix`."""

from seqmix.cli import app

app(prog_name="seqmix")
