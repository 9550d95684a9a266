"""`mosaic.transformers.patch`, against the stock models."""

import copy
import os
import re
from pathlib import Path

import pytest
from conftest import ON_GPU, needs_gpu

import mosaic

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
transformers = pytest.importorskip("transformers", reason="transformers is not installed")
patch = pytest.importorskip("mosaic.transformers").patch

DEVICE = "cuda" if ON_GPU else "cpu"
SIZES = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
KINDS = {
    "llama": LLAMA | {"tie_word_embeddings": True, "num_hidden_layers": 2},
    "mistral": LLAMA | {"sliding_window": 5},
    "qwen2": LLAMA,
    "qwen3": LLAMA,
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0},
}


def make(kind, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | KINDS[kind] | {"initializer_range": 0.15} | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight.data = (weight + 0.2 * (weight.ndim == 1) * torch.randn_like(weight)).bfloat16().float()
    return model.to(DEVICE)


def tokens(*shape):
    return torch.randint(99, shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)


def error(got, expected):
    return ((got.float() - expected).norm() / expected.norm()).item()


def in_bf16(model):
    """Only its weights, as `from_pretrained` leaves RoPE's frequencies in float32."""
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    return model


def check_near_float32(wide, run):
    """Each tensor that `run` gives for the patched model is off by at most twice what the stock bf16 model's is."""
    expected, stock, ours = (run(model) for model in (wide, in_bf16(wide), patch(in_bf16(wide))))
    for name, reference in expected.items():
        assert error(ours[name], reference) <= max(2 * error(stock[name], reference), 2**-8), name


def step(model, **options):
    ids = tokens(2, 16)
    loss = model.train()(ids, labels=ids.masked_fill(ids < 9, -100), **options).loss
    loss.backward()
    return {"loss": loss.detach(), **{name: weight.grad for name, weight in model.named_parameters()}}


@pytest.mark.parametrize("kind", KINDS)
def test_a_training_step_is_as_near_float32_as_the_stock_models(kind):
    check_near_float32(make(kind), step)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_generating_from_padded_prompts_gives_the_stock_models_logits(kind):
    ids, mask = tokens(2, 6), torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6], device=DEVICE)
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    wide = make(kind).eval()
    for cache in ("dynamic", "static"):
        expected, ours = (
            model.generate(ids, attention_mask=mask, cache_implementation=cache, disable_compile=True, **options)
            for model in (wide, patch(copy.deepcopy(wide)))
        )
        torch.testing.assert_close(ours.logits, expected.logits, rtol=1e-3, atol=1e-3)


def test_packed_documents_do_not_see_each_other():
    positions = torch.cat([torch.arange(7), torch.arange(9)]).to(DEVICE).expand(2, -1)
    check_near_float32(make("llama"), lambda model: step(model, position_ids=positions, use_cache=False))


def test_float32_weights_train_under_autocast_with_checkpoints():
    stock = make("llama")
    ours = patch(copy.deepcopy(stock))
    ours.gradient_checkpointing_enable()
    expected = step(stock, num_items_in_batch=50)
    with torch.autocast(DEVICE, torch.bfloat16):
        found = step(ours, num_items_in_batch=50)
    assert all(found[name].dtype == torch.float32 and error(found[name], it) < 0.05 for name, it in expected.items())


def test_the_model_compiles_as_one_graph():
    model = patch(in_bf16(make("llama")))
    compiled = copy.deepcopy(model)
    compiled.compile(backend="inductor" if ON_GPU else "aot_eager", fullgraph=True)
    expected, found = step(model), step(compiled)
    assert all(error(found[name], it.float()) < 0.03 for name, it in expected.items())


def test_only_training_with_labels_drops_the_logits():
    model, ids = patch(in_bf16(make("llama"))), tokens(2, 16)
    fused = model.train()(ids, labels=ids, output_hidden_states=True)
    assert fused.logits is None and len(fused.hidden_states) == 3
    for other in (model.eval()(ids, labels=ids), patch(model, fused_loss=False).train()(ids, labels=ids)):
        assert other.logits.shape == (2, 16, 99)
        torch.testing.assert_close(other.loss, fused.loss, rtol=1e-4, atol=0)


def test_a_layer_with_a_hook_is_not_fused_away():
    def hooked(model):
        for name, module in model.named_modules():
            if name.endswith(("0.mlp.up_proj", "0.self_attn.v_proj", "1.post_attention_layernorm", "lm_head")):
                module.register_forward_hook(lambda module, inputs, output: output / 2)
        return step(model)

    wide = make("llama")
    expected = hooked(copy.deepcopy(wide))
    assert all(error(it, expected[name]) < 0.05 for name, it in hooked(patch(in_bf16(wide))).items())


def test_a_replaced_or_hooked_activation_counts():
    def changed(model):
        first, second = (layer.mlp for layer in model.model.layers)
        first.act_fn = torch.nn.ReLU()
        second.act_fn.register_forward_hook(lambda module, inputs, output: -output)
        return step(model)

    wide = make("llama")
    expected = changed(copy.deepcopy(wide))
    assert all(error(it, expected[name]) < 0.15 for name, it in changed(patch(in_bf16(wide))).items())


def test_a_functional_gradient_is_the_usual_one():
    model, ids = patch(in_bf16(make("llama"))), tokens(2, 9)
    weights = dict(model.named_parameters())
    found = torch.func.grad(lambda it: torch.func.functional_call(model, it, (ids,), {"labels": ids}).loss)(weights)
    model(ids, labels=ids).loss.backward()
    assert all(error(found[name], weight.grad.float()) < 0.02 for name, weight in weights.items())


def test_a_model_with_the_same_configuration_stays_stock():
    stock = make("llama")
    patch(type(stock)(stock.config))
    assert stock.config._attn_implementation == "sdpa"


def test_a_patched_model_saves_a_stock_checkpoint(tmp_path):
    stock = make("llama")
    patch(copy.deepcopy(stock)).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert type(loaded) is type(stock) and loaded.config.architectures == ["LlamaForCausalLM"]
    assert torch.equal(loaded(tokens(1, 4)).logits, stock.eval()(tokens(1, 4)).logits)


def test_the_manuals_sample_runs(monkeypatch):
    """With a tiny model and made-up tokens in place of the download."""
    page = (Path(__file__).parents[3] / "docs/transformers.md").read_text()
    (sample,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    batch = transformers.BatchEncoding({"input_ids": tokens(1, 3)})
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda *_, **__: in_bf16(make("llama")))
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda _: lambda *_, **__: batch)
    names = {}
    exec(sample.replace(".cuda()", "").replace('"cuda"', repr(DEVICE)).replace("tokens=20", "tokens=2"), names)
    assert all(weight.grad.any() for weight in names["model"].parameters())


def test_another_model_is_refused():
    with pytest.raises(mosaic.ArgumentError, match="`model` is a bert"):
        patch(transformers.BertModel(transformers.BertConfig(**SIZES)))


@pytest.mark.skipif(not os.environ.get("MOSAIC_TEST_MODELS"), reason="set MOSAIC_TEST_MODELS=1 to download models")
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_weights(name):
    wide = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    ids = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is the city of", return_tensors="pt")
    with torch.no_grad():
        expected, stock, ours = (it(**ids.to(DEVICE)).logits for it in (wide, in_bf16(wide), patch(in_bf16(wide))))
    ours, stock = ((logits - expected).abs() for logits in (ours, stock))
    print(
        f"{name}: ours are off by {ours.mean():.3f}, at most {ours.max():.3f}; stock {stock.mean():.3f}, {stock.max():.3f}"
    )
    assert ours.max() <= 2 * stock.max() and ours.mean() <= 2 * stock.mean()


def loss_with_gradient(model, ids):
    model.train().zero_grad()
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = model(ids, labels=ids).loss
    loss.backward()
    return loss.detach()


def losses_of_training(model, steps, shadow=None):
    """Each token is one of two that follow the one before, so the loss can fall from ln 4096 to ln 2.

    In each step, `shadow` gets the model's weights, and must find the same loss and gradient.
    """
    generator, losses = torch.Generator().manual_seed(2), []
    optimizer = torch.optim.AdamW(model.train().parameters(), 3e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=20)
    for _ in range(steps):
        jumps = torch.randint(2, (16, 512), generator=generator) * 48 + 5
        ids = ((jumps.cumsum(1) + torch.randint(4096, (16, 1), generator=generator)) % 4096).to(DEVICE)
        losses.append(loss_with_gradient(model, ids))
        if shadow is not None:
            shadow.load_state_dict(model.state_dict())
            assert abs(losses[-1] / loss_with_gradient(shadow, ids) - 1) < 5e-3, len(losses)
            gradients = [torch.cat([it.grad.flatten() for it in own.parameters()]) for own in (model, shadow)]
            assert error(*gradients) < 0.1, len(losses)
        optimizer.step()
        schedule.step()
    return torch.stack(losses)


@needs_gpu
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_200_steps_follow_the_stock_models_loss_and_repeat_exactly(kind):
    sizes = {"vocab_size": 4096, "hidden_size": 512, "num_hidden_layers": 2, "num_attention_heads": 8}
    sizes |= {"intermediate_size": 2048, "num_key_value_heads": 2, "head_dim": 64} if kind == "llama" else {}
    model = make(kind, initializer_range=0.02, **sizes)
    ours = losses_of_training(patch(copy.deepcopy(model)), 200, shadow=copy.deepcopy(model))
    again = losses_of_training(patch(copy.deepcopy(model)), 20)
    stock = losses_of_training(model, 200)
    gap = (ours / stock - 1).abs().max()
    print(f"{kind}: from {stock[0]:.3f} to {stock[-1]:.3f}, ours to {ours[-1]:.3f}, and at most {gap:.2%} apart")
    # Where GPT-2's loss falls fastest, the stock model's own in tf32 is over 2% from that in bf16.
    assert gap < (0.05 if kind == "gpt2" else 0.02)
    assert stock[-1] < stock[0] / 4 and abs(ours[-1] / stock[-1] - 1) < 0.02
    assert torch.equal(ours[:20], again)
