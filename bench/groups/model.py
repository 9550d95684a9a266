"""Decoding one sequence with `examples/llama`, in GB/s of the weights that a step reads.

Ours is that program, in a process of its own, on a checkpoint of random bf16 weights. Its time is the host's between
tokens. The peer is the same model in PyTorch, with fused matrices and a static cache, whose layer and head go through
`torch.compile` and whose whole step is a CUDA graph. All take turns. `MOSAIC_MODELS=1B` picks a size.
"""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from . import AtLeast, AtMost, Result, Results, Row, isolated, medians, timed
from .device import check, normal, rates

COMMON = {"model_type": "llama", "hidden_act": "silu", "vocab_size": 128256, "rms_norm_eps": 1e-5, "rope_theta": 5e5}
COMMON |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
# The sizes of Llama 3.2 1B and 3.1 8B, each with the floor and the aim against a copy.
SIZES = ["hidden_size", "intermediate_size", "num_hidden_layers", "tie_word_embeddings"]
MODELS = {"1B": ((2048, 8192, 16, True), (0.72, 0.80)), "8B": ((4096, 14336, 32, False), (0.87, 0.92))}
PROMPT, TOKENS, ROUNDS = list(range(1000, 1128)), 128, 5
COPIES = 32
# The seconds that a model may take, with the writing of its checkpoint and the compiles.
PATIENCE = 420
# Coordinate descent makes Inductor write its own products of one row.
INDUCTOR = {"inductor/default": {}, "inductor/tuned": {"coordinate_descent_tuning": True}}


def program() -> list[str]:
    """A pack has it ready, and otherwise cargo builds it."""
    built = os.environ.get("MOSAIC_LLAMA")
    manifest = Path(__file__).parents[2] / "examples/llama/Cargo.toml"
    return [built] if built else ["cargo", "run", "--quiet", "--release", f"--manifest-path={manifest}", "--"]


def layer(
    x: Any, added: Any, weights: list[Any], caches: list[Any], angles: Any, position: Any, epsilon: float
) -> tuple[Any, Any]:
    """The residual stream comes and goes as two terms, so that their sum is fused with the norm."""
    (first_norm, qkv, out, second_norm, gate_up, down), (_, kv_heads, length, head_dim) = weights, caches[0].shape
    x = x + added
    heads = (functional.rms_norm(x, x.shape[-1:], first_norm, epsilon) @ qkv.T).view(-1, head_dim)
    (cos, sin), (a, b) = angles[:, position], heads[:-kv_heads].float().chunk(2, -1)
    rotated = torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)
    for cache, new in zip(caches, [rotated[-kv_heads:], heads[-kv_heads:]], strict=True):
        cache[:, :, position] = new[None, :, None]
    is_seen = (torch.arange(length, device=x.device) <= position).view(1, 1, 1, -1)
    queries = rotated[:-kv_heads].view(1, kv_heads, -1, head_dim)
    x = x + functional.scaled_dot_product_attention(queries, caches[0], caches[1], is_seen).reshape(1, -1) @ out.T
    gate, up = (functional.rms_norm(x, x.shape[-1:], second_norm, epsilon) @ gate_up.T).chunk(2, -1)
    return x, (functional.silu(gate) * up) @ down.T


def head(x: Any, added: Any, norm: Any, weight: Any, epsilon: float) -> tuple[Any, Any]:
    logits = functional.rms_norm(x + added, x.shape[-1:], norm, epsilon) @ weight.T
    return logits, logits.argmax(-1)


class Peer:
    def __init__(self, config: dict[str, Any], folder: Path) -> None:
        """Draws the weights, and saves them as a checkpoint too."""
        hidden, inner, kv_heads = (config[it] for it in ("hidden_size", "intermediate_size", "num_key_value_heads"))
        head_dim, saved = hidden // config["num_attention_heads"], {}

        def draw(rows: dict[str, int], *columns: int) -> Any:
            parts = {f"{name}.weight": 0.02 * normal(count, *columns) + (not columns) for name, count in rows.items()}
            saved.update({name: part.cpu() for name, part in parts.items()})
            return torch.cat(list(parts.values()))

        def draw_layer(at: str) -> list[Any]:
            qkv = {"q": hidden, "k": kv_heads * head_dim, "v": kv_heads * head_dim}
            return [
                draw({f"{at}.input_layernorm": hidden}),
                draw({f"{at}.self_attn.{name}_proj": rows for name, rows in qkv.items()}, hidden),
                draw({f"{at}.self_attn.o_proj": hidden}, hidden),
                draw({f"{at}.post_attention_layernorm": hidden}),
                draw({f"{at}.mlp.gate_proj": inner, f"{at}.mlp.up_proj": inner}, hidden),
                draw({f"{at}.mlp.down_proj": hidden}, inner),
            ]

        self.embedding = self.head = draw({"model.embed_tokens": config["vocab_size"]}, hidden)
        if not config["tie_word_embeddings"]:
            self.head = draw({"lm_head": config["vocab_size"]}, hidden)
        self.layers = [draw_layer(f"model.layers.{index}") for index in range(config["num_hidden_layers"])]
        self.norm, self.epsilon = draw({"model.norm": hidden}), config["rms_norm_eps"]
        save_file(saved, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))

        length, device = len(PROMPT) + TOKENS, self.norm.device
        angles = torch.outer(torch.arange(length), config["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim))
        self.angles = torch.stack([angles.cos(), angles.sin()]).to(device)
        self.caches = [[self.norm.new_zeros(1, kv_heads, length, head_dim) for _ in "kv"] for _ in self.layers]
        self.token, self.position = (torch.zeros(1, dtype=torch.int64, device=device) for _ in range(2))
        self.nothing = self.norm.new_zeros(1, hidden)

    def step(self, run_layer: Callable[..., Any], run_head: Callable[..., Any]) -> Any:
        x, added = functional.embedding(self.token, self.embedding), self.nothing
        for weights, caches in zip(self.layers, self.caches, strict=True):
            x, added = run_layer(x, added, weights, caches, self.angles, self.position, self.epsilon)
        logits, token = run_head(x, added, self.norm, self.head, self.epsilon)
        self.token.copy_(token)
        self.position.add_(1)
        return logits

    def captured(self, options: dict[str, Any]) -> Callable[[], Any]:
        """What replays a step, and gives its logits."""
        compiled = [torch.compile(part, fullgraph=True, dynamic=False, options=options) for part in (layer, head)]
        graph = torch.cuda.CUDAGraph()
        self.position.zero_()
        for _ in range(2):
            self.step(*compiled)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            logits = self.step(*compiled)

        def replay() -> Any:
            graph.replay()
            return logits

        return replay

    def logits_after(self, step: Callable[[], Any], tokens: list[int]) -> Any:
        self.position.zero_()
        rows = []
        for token in tokens:
            self.token.fill_(token)
            rows.append(step().clone())
        return torch.cat(rows)

    def seconds_of_step(self, step: Callable[[], Any]) -> float:
        self.position.fill_(len(PROMPT))
        return seconds_of(step, TOKENS - 1)


def seconds_of(work: Callable[[], object], times: int) -> float:
    def repeat() -> None:
        for _ in range(times):
            work()
        torch.cuda.synchronize()

    torch.cuda.synchronize()
    return timed(repeat) / times


def start(folder: Path, tokens: int, *more: object) -> subprocess.Popen[str]:
    command = [*program(), folder, "--ids", "--json", "--ignore-eos", "-n", tokens, *more]
    return subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def ask(process: subprocess.Popen[str], is_new_prompt: bool = True) -> dict[str, Any]:
    assert process.stdin and process.stdout
    if is_new_prompt:
        print(*PROMPT, file=process.stdin, flush=True)
    if not (line := process.stdout.readline()):
        raise RuntimeError(f"the example ended with the status {process.wait()}")
    report = json.loads(line)
    return {**report, **report["answers"][0]}


def run_once(folder: Path) -> tuple[dict[str, Any], float]:
    """The report of a run that fills the cache of kernels, and the next run's seconds to a token beyond reading."""
    prompt = " ".join(map(str, PROMPT))
    with start(folder, TOKENS, "--logits", folder / "logits", prompt) as process:
        report = ask(process, False)
    begun = time.perf_counter()
    with start(folder, 1, prompt) as process:
        reading = ask(process, False)["reading_seconds"]
        return report, time.perf_counter() - begun - reading


def our_step(process: subprocess.Popen[str]) -> float:
    times = ask(process)["seconds"]
    return float(times[-1] - times[0]) / (len(times) - 1)


def race(name: str, folder: Path) -> Results:
    sizes, targets = MODELS[name]
    peer = Peer(COMMON | dict(zip(SIZES, sizes, strict=True)), folder)
    report, first_token = run_once(folder)
    steps = {label: peer.captured(options) for label, options in INDUCTOR.items()}
    for label, step in steps.items():
        theirs = peer.logits_after(step, PROMPT + report["tokens"][:-1])[-TOKENS:]
        check(f"ours, against {label},", load_file(folder / "logits")["0"].to(theirs.device), theirs, 0.15)

    source, copy = (normal(report["bytes_of_step"] // 4) for _ in range(2))
    turns = {label: partial(peer.seconds_of_step, step) for label, step in steps.items()}
    turns["copy/driver"] = partial(seconds_of, lambda: copy.copy_(source), COPIES)
    turns["copy/kernel"] = partial(seconds_of, lambda: torch.mul(source, 1, out=copy), COPIES)
    with start(folder, TOKENS) as process:
        each = medians(ROUNDS, {"ours": partial(our_step, process), **turns})
    best = {who: min(each[it] for it in each if it.startswith(who)) for who in ("ours", "copy", "inductor")}
    case = f"Llama {name}, {TOKENS} tokens after {len(PROMPT)}"
    row = rates("model", case, "GB/s", report["bytes_of_step"] / 1e9, best)
    yield row, [AtLeast("ours / copy", row.ours / row.peers["copy"], *targets)]
    case = f"Llama {name}, the first token beyond reading the weights"
    yield Row("model", case, "s", first_token, {}), [AtMost("seconds, with cached kernels", first_token, 1.0)]


def in_folder(name: str) -> list[Result]:
    with tempfile.TemporaryDirectory() as folder:
        return list(race(name, Path(folder)))


def measure() -> Results:
    names = os.environ.get("MOSAIC_MODELS", ",".join(MODELS)).split(",")
    return isolated.in_turn({f"Llama {name}": partial(in_folder, name) for name in names}, PATIENCE)
