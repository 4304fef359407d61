"""Expert layers: their hand-written backward pass, the work that they do, and what is built on them."""

import dataclasses
import re

import jax
import numpy as np
import peft
import pytest
import torch
from flax import nnx
from jax.sharding import AbstractMesh

import easydel as ed
from contract.decoders import CASES
from contract.vision import VISION
from easydel.layers.experts import Experts
from easydel.layers.init import Init
from easydel.layers.mlp import GatedMLP
from easydel.layers.selection import select_layers
from easydel.sharding.activations import ActivationSharding
from tiny import Tiny, as_torch, assert_close, load, on_mesh, token_ids, trained

BY_NAME = {str(case): case for case in CASES}
MIXTRAL, QWEN = BY_NAME["mixtral-causal_lm-0"], BY_NAME["qwen3_moe-causal_lm-0"]
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}


def build(case, folder):
    reference = case.reference()
    reference.save_pretrained(folder)
    return Tiny(reference, folder)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return build(MIXTRAL, tmp_path_factory.mktemp("mixtral"))


@pytest.mark.parametrize("dims", [None, pytest.param((1, 2, 2, 2), marks=pytest.mark.full)])
def test_gradients_match_transformers(mixtral, tmp_path, dims):
    """With the balancing loss, and by the path that the Trainer takes."""
    reference = dataclasses.replace(MIXTRAL, config=MIXTRAL.config | BALANCED).reference()
    reference(**as_torch(MIXTRAL.batch)).loss.backward()
    for weight in reference.parameters():
        weight.data = weight.grad
    reference.save_pretrained(tmp_path)  # which takes its stacked experts apart

    model = load(mixtral.folder, **BALANCED)
    model = on_mesh(model, dims, gradient_checkpointing=True) if dims else model
    grads = jax.jit(jax.grad(lambda model: model.chunked_loss(**MIXTRAL.batch).loss))(model)
    jax.tree.map(lambda ours, theirs: assert_close(ours, theirs, 1e-5), grads.parameters, load(tmp_path).parameters)


@pytest.mark.parametrize(("tokens", "most"), [(1, 1.0), (512, 1.5)])
def test_work_follows_the_experts_chosen(tokens, most):
    """Counted as the program runs: every expert on every token would be 8 times the least."""
    rows = []

    class Counting(GatedMLP):
        def __call__(self, x):
            jax.debug.callback(lambda x: rows.append(x.size // x.shape[-1]), x)
            return super().__call__(x)

    init = Init(nnx.Rngs(0))
    mlp = Counting(8, 8, "silu", init)
    layer = Experts(8, [jax.tree.map(lambda x: x, mlp) for _ in range(16)], 2, True, init)
    x = np.random.default_rng(0).standard_normal((1, tokens, 8), np.float32)
    mixed = jax.jit(lambda layer: layer(x, ActivationSharding(AbstractMesh((), ()), ed.PartitionAxis())))(layer)
    jax.effects_barrier()
    assert 2 * tokens <= sum(rows) <= most * 2 * tokens
    np.testing.assert_allclose(mixed, mlp(x), atol=1e-8)  # equal experts, so a dropped token would show


@pytest.mark.parametrize("case", [MIXTRAL, pytest.param(QWEN, marks=pytest.mark.full)], ids=str)
def test_router_logits_and_the_balancing_loss_match_transformers(case, tmp_path):
    tiny = build(case, tmp_path)
    with torch.no_grad():
        theirs = tiny.reference(**as_torch(case.batch), output_router_logits=True)
    ours = tiny.model(**case.batch, output_router_logits=True)
    assert_close(ours.aux_loss, theirs.aux_loss, 1e-5)
    assert_close(ours.loss, theirs.loss, 1e-5)
    real = case.batch["attention_mask"].ravel() == 1
    for outputs in (ours, tiny.model.model(**case.inputs, output_router_logits=True)):
        assert_close(np.stack(outputs.router_logits)[:, real], np.stack(theirs.router_logits)[:, real])
    assert "aux_loss" not in tiny.model(**case.batch)
    assert {"use_cache", "logits_to_keep", "output_router_logits"} < set(tiny.model.static_arguments)


def test_each_token_that_counts_bears_the_balancing_loss_once(mixtral):
    model, batch = load(mixtral.folder, **BALANCED), MIXTRAL.batch
    outputs, mean = model.compute_loss(**batch)
    plain = model.compute_loss(**batch, output_router_logits=False)[1]
    assert_close(mean.loss, plain.loss + 0.5 * outputs.aux_loss, 1e-5)
    summed = model.compute_loss(**batch, loss_config=ed.LossConfig(reduction="sum"))[1]
    halved = model.compute_loss(**batch, loss_kwargs={"num_items_in_batch": 2 * mean.weight_sum})[1]
    assert_close([summed.loss / mean.weight_sum, 2 * halved.loss], [mean.loss] * 2, 1e-5)
    assert model.compute_loss(**batch | {"attention_mask": 0 * batch["attention_mask"]})[1].loss == 0


@pytest.mark.full
def test_the_trainer_adds_each_batchs_balancing_loss_and_leaves_filler_out(mixtral):
    ids, reference = token_ids(4, 16), dataclasses.replace(MIXTRAL, config=MIXTRAL.config | BALANCED).reference()
    with torch.no_grad():
        losses = [reference(**as_torch({"input_ids": part, "labels": part})).loss for part in (ids[:3], ids[3:])]
    args = ed.TrainingArguments(per_device_eval_batch_size=3, disable_tqdm=True)
    trainer = ed.Trainer(load(mixtral.folder, **BALANCED), args, eval_dataset={"input_ids": ids})
    assert_close(trainer.evaluate()["eval_loss"], np.average(losses, weights=[3, 1]))


@pytest.mark.full
def test_no_device_holds_or_gathers_a_whole_expert_under_tp(mixtral):
    model = on_mesh(mixtral.model, (2, 1, 4, 1))
    kernels = [value for path, value in model.parameters.items() if "experts" in path]
    assert {4 * kernel.addressable_shards[0].data.nbytes for kernel in kernels} == {kernels[0].nbytes}
    layer, sharding = model.blocks[0].block_sparse_moe, model.activation_sharding
    program = jax.jit(lambda layer, x: layer(x, sharding)).lower(layer, np.ones((2, 16, 32), np.float32)).compile()
    assert "f32[32,12]" in program.as_text()
    assert not re.search(r"f32\[(32,48|48,32)\]", program.as_text())


def test_routers_under_an_image_model_are_spared_too():
    config = ed.LlavaConfig(text_config={"model_type": "mixtral", **MIXTRAL.config}, vision_config=VISION)
    layers = select_layers(ed.LlavaForConditionalGeneration.lazy_init(config), None, "pattern")
    assert {path[-1] for path in layers} & {"gate", "w1"} == {"w1"}


def test_the_planner_counts_the_chosen_experts_alone():
    """A token through 2 of 8 experts costs what it does through one MLP of twice the size, but for the router."""
    sizes = {"num_hidden_layers": 1, "intermediate_size": 4096}
    sparse, dense = ed.MixtralConfig(**sizes), ed.MistralConfig(**sizes | {"intermediate_size": 8192})
    for job in (("inference", 1, 128), ("lora", 16, 2048)):  # bound by reading weights, and by arithmetic
        seconds = [ed.plan(config, "v5e-1", *job).table.step_seconds[0] for config in (sparse, dense)]
        assert seconds[0] == pytest.approx(seconds[1], rel=0.01)


@pytest.mark.full
def test_router_noise_acts_only_with_a_key(mixtral):
    model, ids = load(mixtral.folder, router_jitter_noise=0.3), token_ids(2, 16)
    assert_close(model(ids).logits, mixtral.logits(ids))
    assert np.abs(model(ids, dropout_key=jax.random.key(0)).logits - mixtral.logits(ids)).max() > 0.01


@pytest.mark.full
def test_calibration_reaches_the_experts(mixtral):
    ids, options = token_ids(16, 32), {"block_size": 16, "quantization_pattern": "experts", "verbose": False}
    rounded = [mixtral.model.quantize("nf4", **options, calibration=batch) for batch in (None, {"input_ids": ids})]
    nearest, calibrated = (np.median(np.abs(model(ids).logits - mixtral.logits(ids))) for model in rounded)
    assert calibrated < 0.95 * nearest


@pytest.mark.full
def test_calibration_leaves_padding_out_when_the_sequence_is_split(mixtral):
    mask = np.arange(16) < np.array([[16], [5], [9], [3]])
    batch, options = {"input_ids": token_ids(4, 16), "attention_mask": mask}, {"block_size": 16, "verbose": False}
    models = mixtral.model, on_mesh(mixtral.model, (1, 2, 1, 4))
    rounded = (
        each.quantize("nf4", **options, quantization_pattern="0.block_sparse", calibration=batch) for each in models
    )
    jax.tree.map(assert_close, *(each.dequantize().parameters for each in rounded))


@pytest.mark.full
@pytest.mark.parametrize("case", [MIXTRAL, QWEN], ids=str)
def test_adapters_on_attention_and_experts_open_in_peft(case, tmp_path):
    tiny, ids = build(case, tmp_path / "base"), token_ids()
    adapted = trained(tiny.model.apply_lora_to_layers(2), 0.1)
    adapted.save_adapter(tmp_path / "adapter")
    with torch.no_grad():
        theirs = peft.PeftModel.from_pretrained(tiny.reference, tmp_path / "adapter")(torch.tensor(ids)).logits
    assert_close(adapted(ids).logits, theirs)
