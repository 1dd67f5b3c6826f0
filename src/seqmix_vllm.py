"""What vLLM imports to find seqmix. It lies outside the package, so that finding it imports nothing else."""

import os


def register() -> None:
    if (setting := os.environ.get("SEQMIX_VLLM", "0")) not in ("", "0"):
        from seqmix.vllm import install

        install(setting)
