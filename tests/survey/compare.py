"""Comparing a switched model with stock, in every way that a user calls it.

    python -m tests.survey.compare [type ...]

prints a line for each causal language model type: what runs on seqmix, what is left, and any fault.
"""

import copy
import inspect
import re
import sys
import warnings
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from seqmix import hf
from seqmix.hf import methods, routes
from tests.survey import tiny

LENGTH, PADS, PARTS = 21, 6, (12, 2, 11)  # all but the short part are longer than tiny.WINDOW
_ATTENDS = re.compile("^attention$|indexer|compressor")
_LINEAR = {"linear_attention", "linear_attention_step"}


class Operators(TorchDispatchMode):
    """Collects the names of the seqmix operators that run."""

    def __init__(self):
        super().__init__()
        self.used = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "seqmix":
            self.used.add(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


def differs(got, want):
    return got.shape != want.shape or not (got - want).norm() <= 1e-3 * want.norm() + 1e-6


def tokens(*shape, seed=0):
    return torch.randint(20, 100, shape, generator=torch.Generator().manual_seed(seed))


def padded(where):
    mask = torch.ones(2, LENGTH, dtype=torch.long)
    mask[0, {"left": slice(PADS), "right": slice(-PADS, None), "holes": slice(6, 11)}[where]] = 0
    return {"input_ids": tokens(2, LENGTH) * mask, "attention_mask": mask}


def _row_by_row(real, module, args, kwargs, result):
    """A hook that replaces a layer's output by what it gives for each row's real tokens alone."""

    def own(x, row):
        if not isinstance(x, torch.Tensor):
            return x
        is_mask = x.dim() == 4 or (x.shape == real.shape and torch.equal(x.bool(), real))
        return None if is_mask else x.expand(len(real), *x.shape[1:])[row, real[row]][None]

    for row, out in enumerate(result[0] if isinstance(result, tuple) else result):
        alone = module.forward(*[own(x, row) for x in args], **{name: own(x, row) for name, x in kwargs.items()})
        out[real[row]] = (alone[0] if isinstance(alone, tuple) else alone)[0]


def _padding_first(module, args):
    """Kolibri's stock indexer scores the wrong keys unless all padding stands at the left."""
    q, k, counts, *rest = args
    if counts[0, 0] == 0:  # so it is no static cache
        k = k.take_along_dim(counts.diff().argsort(dim=1, stable=True)[:, None, :, None], 2)
    return q, k, counts, *rest


def _stable_topk(x, k, dim=-1, largest=True, sorted=True):
    """PyTorch's breaks ties in no set order. A padding token's embedding is zero, so all its scores tie."""
    return torch.return_types.topk([y.narrow(dim, 0, k) for y in x.sort(dim=dim, descending=largest, stable=True)])


@dataclass
class Outcome:
    report: hf.Report
    used: set = field(default_factory=set)
    warnings: list = field(default_factory=list)
    faults: list = field(default_factory=list)
    unserved: list = field(default_factory=list)  # the calls on which stock itself raises


class Comparison:
    """`extra` holds the inputs that a model needs beside its tokens, and `image` says which of those are an image's."""

    def __init__(self, stock, extra=None, image=None):
        self.image = image
        self.stock, self.ours, self.extra = stock, copy.deepcopy(stock), extra or tiny.extra_inputs(stock, LENGTH)
        self.outcome = Outcome(hf.enable(self.ours))
        for module in stock.modules():
            if type(module).__name__ == "Kolibri1_1Indexer":
                module.register_forward_pre_hook(_padding_first)

    def run(self):
        with (
            warnings.catch_warnings(record=True) as self.caught,
            mock.patch.object(torch.Tensor, "topk", _stable_topk),
        ):
            warnings.simplefilter("always")
            self.check("plain", self.logits, {"input_ids": tokens(2, LENGTH)})
            for where in ("left", "right", "holes"):
                self.check(f"padded {where}", self.logits, padded(where))
            self.check("gradients", self.gradients, padded("right"))
            if self.stock.can_generate():
                for cache in ("dynamic", "static"):
                    self.check(f"{cache} cache", self.generated, padded("left") | {"cache_implementation": cache})
            if "plain" not in self.outcome.unserved:
                self.check_report()
                if not self.extra and not self.stock.config.is_encoder_decoder:
                    self.check_packing()
        self.outcome.warnings = [str(w.message) for w in self.caught if "seqmix" in str(w.message)]
        return self.outcome

    def check(self, name, measure, inputs):
        try:
            want = measure(self.stock, inputs)
        except Exception:
            return self.outcome.unserved.append(name)
        try:
            if differs(measure(self.ours, inputs), want) and not self.is_as_if_alone(measure, inputs):
                self.outcome.faults.append(f"{name}: differs")
        except Exception as error:
            self.outcome.faults.append(f"{name}: {error!r}")

    def is_as_if_alone(self, measure, inputs):
        """Stock lets padding into recurrent states. There, the right answer is what it gives for each row alone."""
        mask, has_states = (
            inputs.get("attention_mask"),
            {x for x in self.outcome.report.replaced if not _ATTENDS.search(x)},
        )
        if mask is None or not has_states or measure == self.gradients:
            return False
        if measure == self.generated:
            rows = [{"input_ids": ids[real][None]} for ids, real in zip(inputs["input_ids"], mask.bool())]
            return not differs(measure(self.ours, inputs), torch.cat([measure(self.stock, row) for row in rows], 1))
        mixers = [self.stock.get_submodule(name) for name in has_states if not name.endswith("norm")]
        hooks = [x.register_forward_hook(partial(_row_by_row, mask.bool()), with_kwargs=True) for x in mixers]
        want = measure(self.stock, inputs | {"use_cache": False})
        for hook in hooks:
            hook.remove()
        return not differs(measure(self.ours, inputs), want)

    def completed(self, inputs):
        ids = inputs["input_ids"]
        return (
            inputs
            | self.extra
            | {"input_ids": ids if self.image is None else ids.masked_fill(self.image, tiny.IMAGE_TOKEN)}
        )

    def output(self, model, inputs):
        """For the real tokens."""
        if model.config.is_encoder_decoder:
            return model(**self.completed(inputs), decoder_input_ids=tokens(2, 13, seed=1))[0]
        out, mask = model(**self.completed(inputs))[0], inputs.get("attention_mask")
        return out if mask is None or out.shape[:2] != mask.shape else out[mask.bool()]

    @torch.no_grad()
    def logits(self, model, inputs):
        return self.output(model, inputs)

    def gradients(self, model, inputs):
        parameters = [x for x in model.parameters() if x.requires_grad]
        loss = self.output(model, inputs | {"use_cache": False}).sin().sum()
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, parameters, materialize_grads=True)])

    def generated(self, model, inputs):
        options = dict(max_new_tokens=3, min_new_tokens=3, do_sample=False, return_dict_in_generate=True)
        return torch.stack(model.generate(**self.completed(inputs), **options, output_logits=True).logits)

    def check_packing(self):
        """Each sequence is as if alone, or else a warning says that it may not be."""
        parts = [tokens(1, n, seed=n) for n in PARTS]
        places = [torch.arange(n)[None] for n in PARTS]
        packed = {"input_ids": torch.cat(parts, 1), "position_ids": torch.cat(places, 1)}
        other = packed | {"input_ids": torch.cat([parts[0] + 1, *parts[1:]], 1)}
        try:
            alone = torch.cat(
                [self.logits(self.stock, {"input_ids": x, "position_ids": p}) for x, p in zip(parts, places)], 1
            )
            self.logits(self.stock, packed)
        except Exception:
            return self.outcome.unserved.append("packed")
        takes_positions = "position_ids" in inspect.signature(self.stock.base_model.forward).parameters
        try:
            got, with_other = self.logits(self.ours, packed), self.logits(self.ours, other)
        except Exception as error:
            return self.outcome.faults.append(f"packed: {error!r}")
        if not any("may leak" in str(w.message) for w in self.caught):
            if differs(got[:, PARTS[0] :], with_other[:, PARTS[0] :]):
                self.outcome.faults.append("packed: leaks")
            elif takes_positions and differs(got, alone):
                self.outcome.faults.append("packed: differs")

    @torch.no_grad()
    def check_report(self):
        """Each module seen to mix tokens lies in one that is reported, and what is reported as replaced runs."""
        report, inputs, calls = self.outcome.report, {"input_ids": tokens(2, LENGTH), "use_cache": False}, {}

        def note(module, args, kwargs):
            calls.setdefault(module, (args, {name: x for name, x in kwargs.items() if name != "cache"}))

        hooks = [module.register_forward_pre_hook(note, with_kwargs=True) for module in self.ours.modules()]
        with Operators() as operators:
            self.output(self.ours, inputs)
        for hook in hooks:
            hook.remove()
        self.outcome.used = operators.used
        if "attention" in report.replaced and not any("attention" in name for name in operators.used - _LINEAR):
            self.outcome.faults.append("attention is reported as replaced, and never runs on seqmix")
        if report.replaced and not operators.used:
            self.outcome.faults.append("nothing runs on seqmix")
        names = {module: name for name, module in self.ours.named_modules()}
        mixing = {names[module] for module, call in calls.items() if _mixes(module, *call)}
        switched = {name for module, name in names.items() if _has_switched_attention(module)}
        reported = switched | set(report.replaced) | set(report.left)
        for name in mixing:
            is_innermost = not any(other.startswith(f"{name}.") for other in mixing | reported)
            # The attention around a mixer with parameters of its own does not stand for it.
            is_own = name in reported or not any(True for _ in self.ours.get_submodule(name).parameters())
            around = reported if is_own else reported - switched - {x for x in report.left if "attn" in x[-12:]}
            if name and is_innermost and not any(f"{name}.".startswith(f"{other}.") for other in around):
                self.outcome.faults.append(f"{name} is unreported")


def _has_switched_attention(module):
    replaced = [method.function for method in methods.replacements_of(module).values()]
    return any(routes.ATTENTION in routes.reroute(function).jobs for function in replaced)


def _mixes(module, args, kwargs):
    """Whether a change to the first token of the module's input reaches the next tokens of its output."""
    x = next((x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)), None)
    if x is None or not x.is_floating_point() or x.dim() < 3 or LENGTH not in x.shape[1:3]:
        return False
    axis, changed = 1 + x.shape[1:].index(LENGTH), x.clone()
    changed.select(axis, 0).add_(torch.randn_like(changed.select(axis, 0)))
    later = []
    for own in (x, changed):
        out = module(
            *[own if y is x else y for y in args], **{name: own if y is x else y for name, y in kwargs.items()}
        )
        out = out[0] if isinstance(out, tuple) else out
        if not isinstance(out, torch.Tensor) or out.dim() < 3 or out.shape[axis] < LENGTH or out.shape[0] != x.shape[0]:
            return False
        later.append(out.narrow(axis, 1, 3).float())
    return differs(*later)


def main(model_types):
    transformers.logging.set_verbosity_error()
    for model_type in model_types or tiny.causal_types():
        outcome = Comparison(tiny.build(model_type)).run()
        left = sorted(set(outcome.report.left.values()))
        print(f"{model_type}: runs {sorted(outcome.used)}, left {left}, faults {outcome.faults}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
