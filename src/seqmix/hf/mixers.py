"""Finding a model's token mixers, and for each what to replace or why to leave it."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from seqmix.chunked.problem import MAX_KEY_SIZE, MAX_VALUE_SIZE
from seqmix.hf import delta_layer, latent, linear, methods, norms, origins, padding, recurrent, routes, selective
from seqmix.hf.indexed import entries, indexers
from seqmix.hf.methods import Function
from seqmix.hf.reroute import PREFIX
from seqmix.ops.conv.problem import MAX_WIDTH
from seqmix.ops.selective.problem import MAX_STATE_SIZE

# Mixers that call nothing which seqmix knows can only be told by their classes' names.
_MIXER = re.compile(
    r"Att(entio)?n|Mixer|Mamba|Recurren|LSTM|GRU|RNN|Fourier|Retention|DeltaNet|Compressor|Indexer|Rwkv"
    r"|(Dynamic|Lightweight)\w*Conv"
)
_NO_MIXER = re.compile(r"Norm|MLP|Mlp|Output|Embed|Rotary|Projection|Gate$|Bias|Adapter|Residual|(?<!Rwkv)FeedForward")
_PICKS_KEYS = re.compile(r"Indexer|Compressor")
_BACK_ENDS = "_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn", "_supports_attention_backend"


@dataclass
class Part:
    """A module that mixes tokens, or a gated norm that follows one."""

    name: str
    module: nn.Module
    job: str
    # Each is a module, the name of its method, and the function to call in its place, if the rerouted one is not all.
    replacements: list[tuple[nn.Module, str, Function | None]] = field(default_factory=list)
    left: str | None = None  # why all or some of it stays as it is
    leaks: bool = False  # whether it may mix packed sequences


def jobs_of(module: nn.Module) -> dict[str, frozenset[str]]:
    """The module's methods that would call seqmix once rerouted, and for what."""
    own = [kind for kind in type(module).__mro__ if not _is_framework(kind)]
    names = {name for kind in own for name, x in vars(kind).items() if inspect.isroutine(x) and name[:2] != "__"}
    found = {name: routes.reroute(methods.function_of(module, name)).jobs for name in sorted(names)}
    return {name: jobs for name, jobs in found.items() if jobs}


def _is_framework(kind: type) -> bool:
    package, _, rest = kind.__module__.partition(".")
    return package in ("torch", "builtins", "peft") or (package == "transformers" and not rest.startswith("models."))


def find(module: nn.Module, name: str = "", owner: Any = None, seen: set[int] | None = None) -> list[Part]:
    """`owner` is the innermost transformers model around the module."""
    seen = set() if seen is None else seen
    if id(module) in seen:
        return []
    seen.add(id(module))
    owner = module if hasattr(type(module), "_supports_sdpa") else owner
    inner = [
        part
        for child_name, child in module.named_children()
        for part in find(child, f"{name}.{child_name}".lstrip("."), owner, seen)
    ]
    jobs = {method: found - {routes.MASK} for method, found in jobs_of(module).items() if found != {routes.MASK}}
    every_job = frozenset[str]().union(*jobs.values())
    replacements: list[Any] = [(module, method, None) for method in jobs]
    kind = type(module).__name__
    others = [part for part in inner if not (isinstance(part.module, nn.Conv1d) and part.module in module.children())]
    is_stock = origins.is_stock(methods.function_of(module, "forward"))
    if kind == "RecurrentGemmaRecurrentBlock" and is_stock:
        return [_griffin(name, module)]
    if kind == "MiniMaxLightningAttention" and is_stock and vars(module)["head_dim"] <= MAX_KEY_SIZE:
        return [Part(name, module, routes.LINEAR, [(module, "forward", linear.lightning)])]
    if hasattr(type(module), "patch_reduce"):  # so what padding's queries give, which no rule defines, matters
        why = "it pools its tokens into patches, padding included"
        return [
            Part(own, x, "other", [], why, True) for own, x in [(name, module), *((p.name, p.module) for p in inner)]
        ]
    if routes.ATTENTION in every_job:
        left = _why_not_attention(module, owner)
        if hasattr(type(module), latent.METHOD) and not left:
            defers = latent.can_defer(module, methods.function_of(module, "forward") or type(module).forward)
            replacements.append((module, PREFIX + latent.METHOD, partial(latent.expand, defers)))
        for part in inner if left else ():
            if part.job == routes.INDEXER:
                part.replacements, part.left, part.leaks = [], "its attention is left", True
        return [Part(name, module, routes.ATTENTION, [] if left else replacements, left, bool(left)), *inner]
    if _PICKS_KEYS.search(kind) and _is_indexed(module):
        return [_indexer(name, module, replacements, is_stock), *inner]
    every_job -= {routes.INDEXER}
    if every_job:
        return [*_recurrent(name, module, every_job, replacements), *others]
    if isinstance(module, nn.Conv1d) and module.kernel_size[0] > 1:
        return [Part(name, module, routes.CONVOLUTION, [], "the model calls this convolution itself", True)]
    if module is not owner and _MIXER.search(kind) and not _NO_MIXER.search(kind):
        is_wrapper = any(part.job != routes.CONVOLUTION or _MIXER.search(type(part.module).__name__) for part in others)
        if not is_wrapper and not any(
            id(x) in seen and _MIXER.search(type(x).__name__) for x in _shared(module, inner)
        ):
            return [_unknown(name, module), *others]
    return inner


def _shared(module: nn.Module, inner: list[Part]) -> Iterator[nn.Module]:
    """Layers below a module that another has listed already."""
    return (x for x in module.modules() if x is not module and not inner and not _NO_MIXER.search(type(x).__name__))


def _unknown(name: str, module: nn.Module) -> Part:
    kind = type(module)
    is_attention = bool(re.search(r"Att(entio)?n", kind.__name__)) and not re.search(
        "Lightning|Linear|Rwkv", kind.__name__
    )
    if kind.__module__.startswith("fla."):
        left = "it is one of fla's own layers, which call fla's kernels themselves"
    elif methods.function_of(module, "forward") is None:
        left = "another library has replaced its forward"
    elif is_attention:
        left = "it does not use transformers' AttentionInterface"
    else:
        left = "seqmix has no kernel for this kind of mixer"
    return Part(name, module, routes.ATTENTION if is_attention else "other", [], left, True)


def _is_indexed(module: nn.Module) -> bool:
    return routes.is_indexed(getattr(inspect.unwrap(type(module).forward), "__globals__", {}))


def _indexer(name: str, module: nn.Module, replacements: list[Any], is_stock: bool) -> Part:
    """An indexer, its scorer, or a compressor."""
    forward = methods.function_of(module, "forward")
    if forward is None or not is_stock:
        return Part(name, module, routes.INDEXER, [], "another library has replaced its forward", True)
    names = set(inspect.unwrap(forward).__code__.co_names)
    if (around := indexers.replacement_for(forward)) is not None:
        replacements = [(module, "forward", around)]
    elif "compress_kv" in names and "indexer" in names:
        replacements = [(module, "forward", entries.around_compressor)]
    elif not replacements or names & {"select_topk_indices", "nvfp4_fake_quantize"}:
        return Part(name, module, routes.INDEXER, [], "it is not an indexer that seqmix knows", True)
    return Part(name, module, routes.INDEXER, replacements)


def _why_not_attention(module: nn.Module, owner: Any) -> str | None:
    is_indexed = _is_indexed(module)
    if not is_indexed and any(_PICKS_KEYS.search(type(child).__name__) for child in module.children()):
        return "an indexer or a compressor picks its keys, in a way that seqmix does not know"
    if not is_indexed and not any(getattr(owner, name, False) for name in _BACK_ENDS):
        return "the model works with its own eager attention only"
    forward = methods.function_of(module, "forward")
    function = inspect.unwrap(forward or type(module).forward)
    code, implementation = function.__code__, origins.implementation_of(module)
    eager = function.__globals__.get("eager_attention_forward")
    is_patched = implementation == "eager" and eager is not None and not origins.is_stock(eager)
    if is_patched or (implementation in origins.IMPLEMENTATIONS and not origins.uses_stock_attention(implementation)):
        return f"other code has taken over {implementation!r}"
    if not is_indexed and "prev_topk_indices" in code.co_varnames:
        return "an earlier layer's indexer picks its keys"
    if any(re.search("dynamic.*mask", name) for name in code.co_names):
        return "it makes a mask of its own from its inputs"
    # Bytecode keeps the names of its calls' keywords among its constants.
    keywords = {name for x in code.co_consts for name in (x if isinstance(x, tuple) else (x,))}
    return "it adds a bias to its scores" if "position_bias" in keywords else None


def _why_not_convolution(module: nn.Module) -> str | None:
    for child in module.children():
        if isinstance(child, nn.Conv1d) and not 2 <= child.kernel_size[0] <= MAX_WIDTH:
            return f"its convolution's width is {child.kernel_size[0]}, not 2 to {MAX_WIDTH}"
    return None


def _recurrent(name: str, module: nn.Module, jobs: frozenset[str], replacements: list[Any]) -> Iterator[Part]:
    job = next(job for job in (routes.DELTA_RULE, routes.LINEAR, routes.SELECTIVE, routes.CONVOLUTION) if job in jobs)
    if job == routes.DELTA_RULE and _takes_delta_layer(module):
        replacements = [
            (x, method, delta_layer.forward if method == "forward" else None) for x, method, _ in replacements
        ]
    if left := _why_not_convolution(module):
        yield Part(name, module, job, [], left, True)
    elif job == routes.SELECTIVE:
        yield _selective(name, module, replacements)
    elif job == routes.CONVOLUTION and _MIXER.search(type(module).__name__):
        convolution = next((own for own, x in module.named_children() if isinstance(x, nn.Conv1d)), "conv1d")
        yield Part(f"{name}.{convolution}", module, job, replacements)
        yield Part(name, module, "other", [], "seqmix does not know its scan; only its convolution is replaced", True)
    else:
        yield Part(name, module, job, _without_padding(module, replacements))
    for own, child in module.named_children():
        if job != routes.CONVOLUTION and re.search("Norm.*Gated|Gated.*Norm", type(child).__name__):
            if (form := norms.form_of(child)) is not None:
                yield Part(f"{name}.{own}", child, "norm", [(child, "forward", partial(recurrent.gated_norm, form))])
            else:
                yield Part(f"{name}.{own}", child, "norm", [], "it is not the norm that seqmix has")


def _selective(name: str, module: nn.Module, replacements: list[Any]) -> Part:
    if not selective.fits(module):
        return Part(name, module, routes.SELECTIVE, [], f"its state is larger than {MAX_STATE_SIZE}", True)
    forward = methods.function_of(module, "forward")
    if (
        forward is not None
        and origins.is_stock(forward)
        and selective.has_the_form(module, routes.reroute(forward).value)
    ):
        return Part(name, module, routes.SELECTIVE, _without_padding(module, [(module, "forward", selective.forward)]))
    why = "its scan runs on seqmix, but its own code tells that nothing of packing or of padding"
    return Part(name, module, routes.SELECTIVE, replacements, why, True)


def _without_padding(module: nn.Module, replacements: list[Any]) -> list[Any]:
    """The replacements, with `padding.around_mixer` outside whatever goes around `forward`."""
    if (forward := methods.function_of(module, "forward")) is None:
        return replacements
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    if not parameters or any(x.kind in (x.VAR_POSITIONAL, x.POSITIONAL_ONLY) for x in parameters):
        return replacements
    names = tuple("**" if x.kind == x.VAR_KEYWORD else x.name for x in parameters)
    inner = next((around for _, method, around in replacements if method == "forward"), None)
    others = [entry for entry in replacements if entry[1] != "forward"]
    return [*others, (module, "forward", partial(padding.around_mixer, names, inner))]


def _takes_delta_layer(module: nn.Module) -> bool:
    forward = methods.function_of(module, "forward")
    if (
        forward is None
        or not origins.is_stock(forward)
        or not delta_layer.has_the_form(module, routes.reroute(forward).value)
    ):
        return False
    sizes: Any = module
    return sizes.head_k_dim <= MAX_KEY_SIZE and sizes.head_v_dim <= MAX_VALUE_SIZE


def _griffin(name: str, module: Any) -> Part:
    if left := _why_not_convolution(module):
        return Part(name, module, "scan", [], left, True)
    replacements: list[Any] = [
        (module, "forward", recurrent.griffin_block),
        (module.conv_1d, "forward", recurrent.griffin_convolution),
        (module.rg_lru, "_rnn_scan", recurrent.griffin_scan),
    ]
    return Part(name, module, "scan", replacements)
