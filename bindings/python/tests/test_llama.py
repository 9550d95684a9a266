"""`examples/llama` against `transformers`. `MOSAIC_LLAMA` names the program, built with the feature `text`.

`MOSAIC_TEST_MODELS=1` also runs a published model, and one of its form with seeded weights. With `MOSAIC_DEVICE=cuda`
they make 200 tokens.
"""

import json
import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

PROGRAM = os.environ.get("MOSAIC_LLAMA", "")
ON_GPU = os.environ.get("MOSAIC_DEVICE", "").startswith("cuda")
pytestmark = pytest.mark.skipif(not PROGRAM, reason="MOSAIC_LLAMA does not name the example")
needs_models = pytest.mark.skipif(not os.environ.get("MOSAIC_TEST_MODELS"), reason="MOSAIC_TEST_MODELS is not set")

TINY = {"vocab_size": 259, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "initializer_range": 0.1}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": None}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TEMPLATE = "{% for it in messages %}<{{ it.role }}>{{ it.content | trim }}{% endfor %}{{ eos_token }}"
# One block of attention then has all the keys, which the simulator runs faster.
SMALL = ["--cache", 64]
DOWN = "model.layers.1.mlp.down_proj.weight"


def seeded(config: Any, dtype: torch.dtype = torch.bfloat16) -> Any:
    """Its norms and biases are random too, and any type holds its weights exactly."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    for vector in (weight for weight in model.parameters() if weight.ndim == 1):
        vector += 0.3 * torch.randn_like(vector)
    return model.to(dtype)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """With Llama 3's RoPE, and a token for each byte."""
    folder, rope = tmp_path_factory.mktemp("llama"), LLAMA_3 | {"original_max_position_embeddings": 32}
    seeded(transformers.LlamaConfig(**TINY, rope_parameters=rope | {"rope_theta": 500.0})).save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({it: at for at, it in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<user>", "<end>", "<unused>"])
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
    wrapped.chat_template = TEMPLATE
    wrapped.save_pretrained(folder)
    return folder


def run(*arguments: object, lines: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run([PROGRAM, *map(str, arguments)], input=lines, capture_output=True, text=True, check=False)


def answers(*arguments: object) -> list[dict[str, Any]]:
    ran = run(*arguments, "--json")
    assert ran.returncode == 0, ran.stderr
    return list(json.loads(ran.stdout)["answers"])


def numbers(*lengths: int) -> list[str]:
    return [" ".join(str((7 * at * at + length) % 256) for at in range(length)) for length in lengths]


def check_logits(folder: Path, scratch: Path, *arguments: object, like: Path | None = None) -> list[dict[str, Any]]:
    """Fed the same tokens, they are at most twice as far from those of `float32` as bf16's in `transformers` are."""
    found = answers(folder, *arguments, "--logits", scratch / "logits")
    logits, load = load_file(scratch / "logits"), transformers.AutoModelForCausalLM.from_pretrained
    exact, stock = (
        load(like or folder, dtype=dtype).requires_grad_(False) for dtype in (torch.float32, torch.bfloat16)
    )
    for index, answer in enumerate(found):
        ids, count = torch.tensor([answer["prompt_tokens"] + answer["tokens"][:-1]]), len(answer["tokens"])
        reference, theirs = (model(ids).logits[0, -count:].float() for model in (exact, stock))
        ours, theirs = ((it - reference).abs() for it in (logits[str(index)].float(), theirs))
        print(f"{count} tokens: {ours.mean():.3f}, {ours.max():.3f} against {theirs.mean():.3f}, {theirs.max():.3f}")
        assert ours.mean() <= 2 * theirs.mean() and ours.max() <= 2 * theirs.max()
        if "--temperature" not in arguments:
            assert answer["tokens"] == logits[str(index)].argmax(1).tolist()
    return found


def test_a_chat_is_tokenized_answered_and_streamed(tiny: Path, tmp_path: Path) -> None:
    (answer,) = check_logits(tiny, tmp_path, " Grüße ", "-n", 24, *SMALL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": " Grüße "}], tokenize=False)
    assert answer["prompt_tokens"] == tokenizer.encode(chat) and len(answer["tokens"]) == 24
    assert answer["text"].rstrip("\ufffd") == tokenizer.decode(answer["tokens"], True).rstrip("\ufffd")
    ran = run(tiny, "--ids", "-n", 3, *SMALL, lines=2 * (" ".join(map(str, answer["prompt_tokens"])) + "\n\n"))
    assert ran.stdout.splitlines() == 2 * [" ".join(map(str, answer["tokens"][:3]))]
    assert answers(tiny, "--raw", "ab", "-n", 1, *SMALL)[0]["prompt_tokens"] == tokenizer.encode("ab")


def test_sequences_join_a_batch_as_others_stop_and_free_their_pages(tiny: Path, tmp_path: Path) -> None:
    arguments = ["--ids", *numbers(30, 1, 14, 20, 9), "-n", 6, "--batch", 2, "--cache", 64, "--temperature", 1]
    whole = [it["tokens"] for it in check_logits(tiny, tmp_path, *arguments)]
    stops, folder = [whole[0][2], whole[2][0]], shutil.copytree(tiny, tmp_path / "stopping")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    cut = [tokens[: 1 + min(at for at, it in enumerate(tokens) if it in stops or at == 5)] for tokens in whole]
    assert [it["tokens"] for it in check_logits(folder, tmp_path, *arguments)] == cut
    assert run(folder, *arguments).stdout.splitlines() == [" ".join(map(str, tokens)) for tokens in cut]
    assert [it["tokens"] for it in answers(tiny, *arguments, "--seed", 1)] != whole


def test_a_long_prompt_in_a_large_batch_of_a_sharded_qwen2(tmp_path: Path) -> None:
    config = transformers.Qwen2Config(**TINY, tie_word_embeddings=True, max_position_embeddings=1027)
    seeded(config, torch.float32).save_pretrained(tmp_path, max_shard_size="100KB")
    found = check_logits(tmp_path, tmp_path, "--ids", *numbers(1023, 2, 3, 4, 5), "-n", 5, "--batch", 5)
    assert [len(it["tokens"]) for it in found] == [4, 5, 5, 5, 5]


def changed(folder: Path, scratch: Path, change: Callable[[dict[str, Any]], object]) -> Path:
    copy, tensors = Path(shutil.copytree(folder, scratch / "changed")), load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, copy / "model.safetensors")
    return copy


@pytest.mark.parametrize("stored", ["both", "head"])
def test_tied_tables_are_taken_as_transformers_takes_them(tiny: Path, tmp_path: Path, stored: str) -> None:
    folder = changed(tiny, tmp_path, lambda all: stored == "both" or all.pop("model.embed_tokens.weight"))
    config = json.loads((tiny / "config.json").read_text()) | {"tie_word_embeddings": True, "eos_token_id": -1}
    del config["max_position_embeddings"]
    (folder / "config.json").write_text(json.dumps(config))
    check_logits(folder, tmp_path, "--ids", "1 2 3", "-n", 2, *SMALL)


def test_a_listed_template_with_pythons_methods(tiny: Path, tmp_path: Path) -> None:
    folder = shutil.copytree(tiny, tmp_path / "listed", ignore=shutil.ignore_patterns("*.jinja"))
    template = "{% if tools is not none %}tools{% endif %}{{ strftime_now('%Y')[:2] }}"
    template += "<user>{{ messages[0].content.strip().upper() }}"
    listed = [{"name": "tool_use", "template": "?"}, {"name": "default", "template": template}]
    config = json.loads((tiny / "tokenizer_config.json").read_text()) | {"chat_template": listed}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": " ab "}], tokenize=False)
    assert chat == "20<user>AB" and answers(folder, " ab ", "-n", 1, *SMALL)[0]["prompt_tokens"] == tokenizer.encode(
        chat
    )


def test_a_bad_line_does_not_end_a_conversation(tiny: Path) -> None:
    ran = run(tiny, "--ids", "-n", 1, *SMALL, lines="1 2\n999\n1 2\n")
    first, second = ran.stdout.splitlines()
    assert ran.returncode == 1 and "has the token 999" in ran.stderr and first == second


def test_4_bit_weights_act_as_their_rounded_values(tiny: Path, tmp_path: Path) -> None:
    def round_layers(tensors: dict[str, Any]) -> None:
        for name in (name for name in tensors if name.endswith("_proj.weight")):
            groups = tensors[name].float().view(-1, 32)
            scales = torch.maximum(groups.amax(1, True) / 7, groups.amin(1, True) / -8).bfloat16().float()
            tensors[name] = ((groups / scales).round().clamp(-8, 7) * scales).view(tensors[name].shape)

    arguments = ["--ids", *numbers(9), "-n", 4, "--int4", 32, *SMALL]
    check_logits(tiny, tmp_path, *arguments, like=changed(tiny, tmp_path, round_layers))


def check_refused(message: str, *arguments: object) -> None:
    ran = run(*arguments)
    assert ran.returncode == 1 and message in ran.stderr and not ran.stdout, ran.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda all: all.pop(DOWN), f"has no tensor `{DOWN}`"),
        (lambda all: all.update({DOWN: all[DOWN].T.contiguous()}), f"`{DOWN}` has the shape [96, 64]"),
        (lambda all: all.update({DOWN: all[DOWN].to(torch.int8)}), f"`{DOWN}` holds I8"),
        (lambda all: all.update({"model.q_norm.weight": torch.ones(1)}), "`model.q_norm.weight`, for which"),
        (lambda all: all[DOWN][3].fill_(torch.nan), f"`{DOWN}` holds a weight that is not finite"),
    ],
)
def test_a_wrong_tensor_is_named(tiny: Path, tmp_path: Path, change: Any, message: str) -> None:
    check_refused(message, changed(tiny, tmp_path, change), "--ids", "1 2", *SMALL)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], "`model.norm.weight` lies at"),
        ("model.safetensors", lambda data: data[:100], "ends inside its header"),
        ("model.safetensors", lambda data: data.replace(b"BF16", b"BF15", 1), "entry of `lm_head.weight`"),
        ("model.safetensors", lambda data: data.replace(b"[259,", b"[258,", 1), "`lm_head.weight` is BF16[258, 64]"),
        ("config.json", lambda data: data.replace(b'"llama"', b'"gpt2"'), '`model_type` is "gpt2"'),
        ("config.json", lambda data: data.replace(b'"llama3"', b'"yarn"'), "`rope_type` is `yarn`"),
        ("config.json", lambda data: data.replace(b'heads": 4', b'heads": 0'), "`num_attention_heads` is 0"),
        ("tokenizer.json", lambda data: data[:50], "tokenizer.json"),
    ],
)
def test_a_damaged_file_is_explained(tiny: Path, tmp_path: Path, name: str, change: Any, message: str) -> None:
    folder = shutil.copytree(tiny, tmp_path / "damaged")
    (folder / name).write_bytes(change((tiny / name).read_bytes()))
    check_refused(message, folder, "a")


def test_bad_requests_are_refused(tiny: Path) -> None:
    check_refused("has the token 259", tiny, "--ids", "259")
    check_refused("has no tokens", tiny, "--ids", "")
    check_refused("has 32 tokens", tiny, "--ids", *numbers(32), "--cache", 32)
    check_refused(f"`{DOWN.replace('1', '0')}` has 96 columns", tiny, "a", "--int4", 64)
    check_refused("is no folder", tiny / "absent", "a")
    assert "must be from 0 to 1" in run(tiny / "absent", "a", "--top-p", 2).stderr


@needs_models
def test_smollm2(tmp_path: Path) -> None:
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]))
    arguments = ["--raw", "The capital of France is", "-n", 200 if ON_GPU else 4, "--cache", 256, "--ignore-eos"]
    assert check_logits(folder, tmp_path, *arguments)[0]["text"].startswith(" Paris")


@needs_models
def test_seeded_weights_in_the_form_of_smollm2(tmp_path: Path) -> None:
    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
    seeded(transformers.LlamaConfig(**sizes, **heads)).save_pretrained(tmp_path)
    arguments = ["--ids", *numbers(5), "-n", 200 if ON_GPU else 2, "--cache", 256, "--ignore-eos", "--temperature", 1]
    check_logits(tmp_path, tmp_path, *arguments)
