"""vLLM's Gated DeltaNet, KDA and Mamba-2 layers on seqmix's steps. docs/vllm.md says how to turn it on."""

import logging

TRIED = (0, 26), (0, 36)  # vLLM's versions. The plugin reads its layers' private attributes, which change often.
log = logging.getLogger("vllm.seqmix")  # which has vLLM's handler


def version() -> tuple[int, ...]:
    import vllm

    return tuple(vllm.__version_tuple__[:2])


def install(setting: str = "1") -> None:
    """Replace the layers of models that are built from now on. `setting` is the value of SEQMIX_VLLM."""
    if setting not in ("1", "force"):
        raise ValueError(f"SEQMIX_VLLM must be 0, 1 or force, got {setting!r}")
    if version() not in TRIED and setting != "force":
        tried = " and ".join(".".join(map(str, x)) for x in TRIED)
        log.warning(
            "seqmix leaves vLLM's kernels in place: it was tried on vLLM %s only. SEQMIX_VLLM=force goes on", tried
        )
        return
    import seqmix.vllm.layers  # noqa: F401
