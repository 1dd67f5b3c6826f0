"""What the commands say about the machine."""

import importlib.metadata
import platform

import torch

import seqmix


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def describe(device: torch.device) -> dict[str, str]:
    try:
        triton = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        triton = "not installed"
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return {
        "seqmix": seqmix.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
    }


def summary(described: dict[str, str]) -> str:
    return ", ".join(value if name == "device" else f"{name} {value}" for name, value in described.items())
