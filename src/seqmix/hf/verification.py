"""`enable(model, verify=True)`: leaving to stock the parts with which a model's logits change."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from seqmix.hf import notices, switch
from seqmix.hf.mixers import Part
from seqmix.runtime import private

NEWEST_SURVEYED = 5, 27
_LENGTHS = 23, 17
# A token's relative error, which has passed through all layers. Rounding may send a few tokens to other experts.
_TOLERANCES = {torch.bfloat16: 0.1, torch.float16: 0.02}
_FLOAT32_TOLERANCE, _SHARE_WITHIN = 2e-3, 0.9


def settle_if_untested(model: Any, parts: list[Part]) -> None:
    """On a transformers that is newer than the survey has seen. A model that cannot be tried is switched as it is."""
    import transformers

    if private.version_of(transformers.__version__)[:2] <= NEWEST_SURVEYED:
        return
    try:
        settle(model, parts)
    except ValueError as error:
        message = f"transformers {transformers.__version__} is newer than seqmix has been tested with"
        notices.warn_once(0, f"{message}, and {type(model).__name__} could not be verified: {error}")


def settle(model: Any, parts: list[Part]) -> None:
    """Take the replacements from the parts that disagree. The model is unswitched before and after."""
    with _evaluating(model):
        try:
            trial = _Trial(model)
        except Exception as error:
            raise ValueError(
                f"verify needs a model that runs on input_ids alone, got one that raises {error!r}"
            ) from error
        if trial.disagreement(parts) is None:
            return
        # Layers of one class stand or fall together. Those that leak have no say on packed input.
        kept = [part for part in parts if not part.replacements]
        kinds = dict.fromkeys(type(part.module) for part in parts if part.replacements)
        for kind in kinds:
            tried = [part for part in parts if part.replacements and type(part.module) is kind]
            whole = len(kept) + len(tried) == len(parts)
            if (found := trial.disagreement(kept + tried, packed=whole)) is not None:
                for part in tried:
                    part.replacements, part.left, part.leaks = [], found, part.job != "norm"
            kept += tried


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


class _Trial:
    def __init__(self, model: Any) -> None:
        self.model, (long, short) = model, _LENGTHS
        words = min(model.config.get_text_config().vocab_size, 1000)
        ids = torch.randint(words // 4, words // 2, (2, long), generator=torch.Generator().manual_seed(0), device="cpu")
        ids, real = ids.to(model.device), torch.ones(2, long, dtype=torch.long, device=model.device)
        real[0, short:] = real[1, : long - short] = 0
        positions = torch.cat([torch.arange(long), torch.arange(short)]).to(model.device)
        self.inputs = {
            "plain": {"input_ids": ids},
            "padded": {"input_ids": ids, "attention_mask": real},
            "packed": {"input_ids": ids.flatten()[None, : long + short], "position_ids": positions[None]},
        }
        self.wanted = {name: self._logits(**self.inputs[name]) for name in ("plain", "padded")}
        self.unpadded: Tensor | None = None  # stock lets padding into some models' states, and seqmix does not
        if not model.config.is_encoder_decoder:
            alone = [
                self._logits(input_ids=ids[i : i + 1, :n], position_ids=positions[None, :n])
                for i, n in enumerate(_LENGTHS)
            ]
            if len(alone[0]) == long:
                self.wanted["packed"] = torch.cat(alone)
                rows = [(ids[i : i + 1, row], positions[None, :long][:, row]) for i, row in enumerate(real.bool())]
                self.unpadded = torch.cat([self._logits(input_ids=x, position_ids=places) for x, places in rows])

    def _logits(self, **inputs: Tensor) -> Tensor:
        """One row for each real token."""
        if self.model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = inputs["input_ids"]
        out, real = self.model(**inputs)[0].float(), inputs.get("attention_mask")
        if real is not None and out.shape[:2] == real.shape:
            return out[real.bool().to(out.device)].flatten(1)
        return out.flatten(0, -2)

    def _error(self, got: Tensor, want: Tensor) -> float:
        errors = (got - want).norm(dim=1) / want.norm(dim=1).clamp(min=1e-30)
        return float(errors.quantile(_SHARE_WITHIN) if self.model.dtype in _TOLERANCES else errors.max())

    def disagreement(self, parts: list[Part], packed: bool = True) -> str | None:
        switch.on(self.model, parts)
        try:
            for name, want in self.wanted.items():
                if name == "packed" and (not packed or any(part.leaks for part in parts)):
                    continue
                got = self._logits(**self.inputs[name])
                error = self._error(got, want)
                if name == "padded" and self.unpadded is not None:
                    error = min(error, self._error(got, self.unpadded))
                if not error <= _TOLERANCES.get(self.model.dtype, _FLOAT32_TOLERANCE):
                    return f"with it on seqmix, the {name} logits differ from stock's by {error:.1%}"
        except Exception as error:
            return f"with it on seqmix, the model raises {error!r}"
        finally:
            switch.off(self.model)
        return None
