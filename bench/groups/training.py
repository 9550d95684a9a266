"""Training steps of a Llama with 1.2 billion random weights in bf16: forward, backward and fused AdamW, in tokens a second.

Ours is the `transformers` model after `mosaic.transformers.patch`, and is not compiled. The peer is the same model under
`torch.compile`, as one graph with its loss. It gets cuDNN's causal attention with no mask and no repeated keys, which
`transformers` would not give a compiled model. Both step the same weights, and take turns. Host time counts.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import mosaic.transformers

from . import AtLeast, AtMost, Results, Row, medians, timed

# The sizes of Llama 3.2 1B.
CONFIG = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "use_cache": False,
}
BATCH, LENGTH = 8, 2048
ROUNDS, STEPS = 5, 4


def causal_attention(_module: Any, q: Any, k: Any, v: Any, _mask: Any, scaling: float, **_options: Any) -> Any:
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling, enable_gqa=True)
    return out.transpose(1, 2), None


def contestants() -> tuple[dict[str, Callable[[Any], Any]], Any]:
    """What gives each one's loss for some tokens, and the optimizer of the weights that they share."""
    transformers.AttentionInterface.register("causal", causal_attention)
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**CONFIG)
        stock = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="causal"
        )
    patched = mosaic.transformers.patch(copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()}))
    losses = {
        "ours": lambda ids: patched(ids, labels=ids).loss,
        "inductor": torch.compile(lambda ids: stock(ids, labels=ids).loss, fullgraph=True),
    }
    return losses, torch.optim.AdamW(stock.parameters(), 1e-5, fused=True)


def train(loss_of: Callable[[Any], Any], optimizer: Any, steps: int) -> None:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for _ in range(steps):
            loss_of(torch.randint(CONFIG["vocab_size"], (BATCH, LENGTH), device="cuda")).backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.cuda.synchronize()


def compare(losses: dict[str, Callable[[Any], Any]], optimizer: Any) -> None:
    """Fails unless the contestants agree on the loss, and on each weight's gradient."""
    ids = torch.randint(CONFIG["vocab_size"], (BATCH, LENGTH), device="cuda")
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        found = [
            [loss, *torch.autograd.grad(loss, optimizer.param_groups[0]["params"])]
            for loss in (loss_of(ids) for loss_of in losses.values())
        ]
    errors = [((a.float() - b.float()).norm() / b.float().norm()).item() for a, b in zip(*found, strict=True)]
    if not (errors[0] < 1e-3 and all(error < 0.1 for error in errors)):
        raise AssertionError(f"the losses differ by {errors[0]:.2e}, and the gradients by up to {max(errors):.2e}")


def race(losses: dict[str, Callable[[Any], Any]], optimizer: Any) -> Results:
    peaks = {}
    for name, loss_of in losses.items():
        train(loss_of, optimizer, 1)
        torch.cuda.reset_peak_memory_stats()
        train(loss_of, optimizer, 1)
        peaks[name] = torch.cuda.max_memory_allocated() / 1e9
    turns = {name: partial(timed, partial(train, loss_of, optimizer, STEPS)) for name, loss_of in losses.items()}
    rates = {name: STEPS * BATCH * LENGTH / seconds for name, seconds in medians(ROUNDS, turns).items()}
    row = Row("training", f"Llama 1B, {BATCH}x{LENGTH} tokens", "tokens/s", rates.pop("ours"), rates)
    memory = f"peak memory, {peaks['ours']:.1f} GB / {peaks['inductor']:.1f} GB"
    speed = AtLeast("ours / inductor", row.ours / row.peers["inductor"], 1.03, 1.15)
    yield row, [speed, AtMost(memory, peaks["ours"] / peaks["inductor"], 1.0)]


def measure() -> Results:
    losses, optimizer = contestants()
    compare(losses, optimizer)
    yield from race(losses, optimizer)
