"""Running a test module's `main` on several ranks."""

import datetime
import importlib
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

ROOT = Path(__file__).parents[2]
LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "NCCL_SOCKET_IFNAME": "lo"}


def run(function, size, folder, *arguments, backend="gloo", before=(), path=None):
    """`function` is "module:name", and takes the strings `arguments`. `before` goes between Python and `-m`."""
    command = [sys.executable, *before, "-m", "tests.support.group", function, folder / "store", backend, str(size)]
    environment = LOOPBACK | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, [os.environ["PYTHONPATH"], path])))}
    logs = [folder / f"rank-{rank}.log" for rank in range(size)]
    ranks = [
        subprocess.Popen(
            [*command, str(rank), *arguments], cwd=ROOT, env=environment, stdout=log.open("w"), stderr=subprocess.STDOUT
        )
        for rank, log in enumerate(logs)
    ]
    codes = [rank.wait() for rank in ranks]
    assert not any(codes), "\n".join(log.read_text()[-4000:] for log in logs)


def main(function, store, backend, size, rank, *arguments):
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(int(rank))
    wait = datetime.timedelta(seconds=180)
    dist.init_process_group(backend, f"file://{store}", timeout=wait, world_size=int(size), rank=int(rank))
    module, name = function.split(":")
    getattr(importlib.import_module(module), name)(*arguments)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
