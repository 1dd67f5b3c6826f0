"""mamba-ssm's sampling loop."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass
class InferenceParams:
    """The layers' caches by `layer_idx`, and how many tokens they hold."""

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0
    batch_size_offset: int = 0
    key_value_memory_dict: dict[int, Any] = field(default_factory=dict)
    lengths_per_sample: Tensor | None = None

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        self.max_seqlen, self.max_batch_size, self.seqlen_offset = max_seqlen, max_batch_size, 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()


class Generated(NamedTuple):
    sequences: Tensor
    scores: tuple[Tensor, ...] | None


def sample(logits: Tensor, top_k: int = 1, top_p: float = 0.0, min_p: float = 0.0, temperature: float = 1.0) -> Tensor:
    """A token for each row. A `top_k` of 1 is greedy, and 0 turns a filter off. `min_p` is a share of the best's."""
    if top_k == 1:
        return logits.argmax(-1)
    best, tokens = logits.topk(min(top_k, logits.shape[-1]) if top_k > 0 else logits.shape[-1])
    weights = (best.float() / temperature).softmax(-1)
    dropped = (weights.cumsum(-1) - weights >= (top_p if 0 < top_p < 1 else 2)) | (weights < min_p * weights[:, :1])
    return tokens.gather(1, weights.masked_fill(dropped, 0).multinomial(1))[:, 0]


@torch.inference_mode()
def decode(
    input_ids: Tensor, model: Any, max_length: int, top_k: int = 1, top_p: float = 0.0, min_p: float = 0.0,
    temperature: float = 1.0, repetition_penalty: float = 1.0, eos_token_id: int | None = None,
    teacher_outputs: Tensor | None = None, vocab_size: int | None = None, cg: bool = False, enable_timing: bool = False,
    output_scores: bool = False, streamer: Any = None,
) -> Generated:  # fmt: skip
    """It stops at `max_length`, or once all rows give `eos_token_id` together. `cg` and `enable_timing` are hints."""
    params, tokens, scores = InferenceParams(max_length, len(input_ids)), input_ids, []
    if streamer is not None:
        streamer.put(input_ids.cpu())
    while tokens.shape[1] < max_length:
        done, length = params.seqlen_offset, tokens.shape[1]
        positions = torch.full_like(tokens[:, :1], done) if done else None
        logits = model(tokens[:, done:], position_ids=positions, inference_params=params, num_last_tokens=1).logits
        logits, params.seqlen_offset = logits[:, -1, :vocab_size], length
        scores += [logits] * output_scores
        if repetition_penalty != 1:
            seen = logits.gather(1, tokens)
            logits = logits.scatter(
                1, tokens, seen * torch.where(seen < 0, repetition_penalty, 1 / repetition_penalty).to(seen.dtype)
            )
        if teacher_outputs is not None and length < teacher_outputs.shape[1]:
            new = teacher_outputs[:, length, None]
        else:
            new = sample(logits, top_k, top_p, min_p, temperature)[:, None]
        tokens = torch.cat([tokens, new], 1)
        if streamer is not None:
            streamer.put(new.cpu())
        if eos_token_id is not None and (new == eos_token_id).all():
            break
    if streamer is not None:
        streamer.end()
    return Generated(tokens, tuple(scores) if output_scores else None)


class GenerationMixin:
    def generate(
        self, input_ids: Tensor, max_length: int, top_k: int = 1, top_p: float = 0.0, min_p: float = 0.0,
        temperature: float = 1.0, return_dict_in_generate: bool = False, output_scores: bool = False, **more: Any,
    ) -> Any:  # fmt: skip
        found = decode(
            input_ids, self, max_length, top_k, top_p, min_p, temperature, output_scores=output_scores, **more
        )
        return found if return_dict_in_generate else found.sequences
