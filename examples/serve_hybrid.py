"""Serve requests of different lengths on a small hybrid model, the way an inference engine does.

    python examples/serve_hybrid.py

Attention's keys lie in pages, and the other layers' states in pools. Prompts are prefilled in chunks, in one batch with
the requests that are decoding. All prompts share a prefix, which is computed once. On a GPU, a step in which all
requests decode is one CUDA graph. The weights are random, so the text is checked against each request run alone.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

import torch
import typer
from torch import Tensor
from train_hybrid import Model, Recurrence

from seqmix.nn import Attention, Batch

PAGE, MOST_PAGES = 16, 16  # tokens in a page, and pages in a request
RUNNING, CHUNK = 3, 48  # requests at a time, and tokens of a prompt at a time
PREFIX_SLOT, NO_SLOT = RUNNING, -1
PREFIX = b"You are a helpful model. Be brief, and be right."  # whole pages, so that no request writes to a shared one
QUESTIONS = (
    b"Why?",
    b"What is a hybrid model, and how does its cache differ from that of attention alone?",
    b"Hi",
    b"Sing.",
)


@dataclass
class Request:
    tokens: list[int]  # the prompt, and then the answer
    final_length: int
    computed: int = 0  # the tokens that the caches hold
    slot: int = NO_SLOT
    first_slot: int = NO_SLOT  # where its next call finds its states
    pages: list[int] = field(default_factory=list)


class Engine:
    def __init__(self, model: Model, prefix_length: int) -> None:
        self.model, self.device, self.prefix_length = model, model.embedding.weight.device, prefix_length
        mixers, pages = [block.mixer for block in model.blocks], RUNNING * MOST_PAGES
        self.pools = [
            x.new_cache(pages, PAGE) if isinstance(x, Attention) else x.new_cache(RUNNING + 1) for x in mixers
        ]
        self.free_slots, self.free_pages = list(range(RUNNING)), list(range(pages))
        self.prefix_pages: list[int] = []
        # A decoding step always has the same shape: idle rows have no slot, and pages of -1.
        self.decoding = self.tensors([[0]] * RUNNING, [Request([], 0)] * RUNNING)
        self.decode = captured(lambda: self.forward(**self.decoding), self.device)

    def tensors(self, tokens: list[list[int]], requests: list[Request]) -> dict[str, Tensor]:
        lists = {
            "tokens": tokens,
            "slots": [request.slot for request in requests],
            "initial_slots": [request.first_slot for request in requests],
            "lengths": [request.computed for request in requests],
            "pages": [request.pages + [-1] * (MOST_PAGES - len(request.pages)) for request in requests],
        }
        return {name: self.integers(values) for name, values in lists.items()}

    def integers(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    @torch.no_grad()
    def forward(self, tokens: Tensor, **places: Tensor) -> Tensor:
        """The likeliest token after each sequence's last."""
        x, batch = self.model.embedding(tokens), Batch(**places)
        for block, pool in zip(self.model.blocks, self.pools):
            x = x + block.mixer.serve(block.norm(x), pool, batch)
            x = x + block.mlp(x)
        return self.model.head(x[:, 0] if batch.cu_seqlens is None else x[0, batch.cu_seqlens[1:] - 1]).argmax(-1)

    def admit(self, request: Request) -> None:
        request.slot, request.pages = self.free_slots.pop(), list(self.prefix_pages)
        if self.prefix_pages:
            request.computed, request.first_slot = self.prefix_length, PREFIX_SLOT
        while len(request.pages) * PAGE < request.final_length:
            request.pages.append(self.free_pages.pop())

    def release(self, request: Request) -> None:
        self.free_slots.append(request.slot)
        self.free_pages += request.pages[len(self.prefix_pages) :]

    def step(self, running: list[Request]) -> None:
        news = [request.tokens[request.computed :][:CHUNK] for request in running]
        if self.prefix_pages and all(len(new) == 1 for new in news):
            idle = RUNNING - len(running)
            for name, values in self.tensors(news + [[0]] * idle, running + [Request([], 0)] * idle).items():
                self.decoding[name].copy_(values)
            following = self.decode()
        else:
            following = self.prefill(running, news)
        for request, new, token in zip(running, news, following.tolist()):
            request.computed, request.first_slot = request.computed + len(new), request.slot
            if request.computed == len(request.tokens):
                request.tokens.append(token)

    def prefill(self, running: list[Request], news: list[list[int]]) -> Tensor:
        inputs = self.tensors([[token for new in news for token in new]], running)
        inputs["cu_seqlens"] = self.integers([0, *accumulate(map(len, news))])
        if not self.prefix_pages and (rest := self.prefix_length - running[0].computed) <= len(news[0]):
            inputs |= {"snapshot_counts": self.integers([[rest]]), "snapshot_slots": self.integers([[PREFIX_SLOT]])}
            self.prefix_pages = running[0].pages[: self.prefix_length // PAGE]
        return self.forward(**inputs)

    def serve(self, requests: list[Request]) -> None:
        """The first request runs alone until it has computed the prefix."""
        waiting, running = list(requests), []
        while waiting or running:
            while waiting and self.free_slots and (self.prefix_pages or not running):
                self.admit(waiting[0])
                running.append(waiting.pop(0))
            self.step(running)
            for request in [request for request in running if len(request.tokens) == request.final_length]:
                running.remove(request)
                self.release(request)


def captured(function: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    if device.type != "cuda":
        return function
    function()  # which compiles the kernels
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = function()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


@torch.no_grad()
def alone(model: Model, prompt: bytes, length: int) -> list[int]:
    """With no cache at all."""
    tokens = torch.tensor([list(prompt)], device=model.embedding.weight.device)
    while tokens.shape[1] < length:
        tokens = torch.cat([tokens, model(tokens)[:, -1:].argmax(-1)], 1)
    return tokens[0].tolist()


def main(seed: int = 0) -> None:
    """Print each answer, and fail unless it is that of its request run alone."""
    torch.manual_seed(seed)
    model = Model(64, 2, 1, (Recurrence.DELTA, Recurrence.MAMBA)).to("cuda" if torch.cuda.is_available() else "cpu")
    model.embedding.weight.detach().mul_(0.02)  # so that the next token depends on more than the last
    prompts = [PREFIX + question for question in QUESTIONS]
    requests = [Request(list(prompt), len(prompt) + 8 + 5 * i) for i, prompt in enumerate(prompts)]
    Engine(model.eval(), len(PREFIX)).serve(requests)
    agree = [request.tokens == alone(model, prompt, request.final_length) for request, prompt in zip(requests, prompts)]
    for request, prompt, same in zip(requests, prompts, agree):
        print("same as alone:" if same else "DIFFERS:", bytes(request.tokens[len(prompt) :]))
    raise typer.Exit(not all(agree))


if __name__ == "__main__":
    typer.run(main)
