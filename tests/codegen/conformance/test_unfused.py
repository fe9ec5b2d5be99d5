"""Combinations of ops that no family has, so that the fusion pass matches them in part or not at all."""

from itertools import product

import pytest

from luce.models.ops.attention import Attention, Rope, RopeConfig, Yarn
from luce.models.ops.columns import split
from luce.models.ops.delta_net import GatedDeltaNet
from luce.models.ops.elementwise import (
    ClampedSwiglu,
    LearnedScale,
    Scale,
    Softcap,
    SwigluClamp,
    gelu_tanh,
    sigmoid,
    silu,
    softplus,
)
from luce.models.ops.latent_attention import LatentAttention
from luce.models.ops.linear import BatchedLinear, Linear
from luce.models.ops.moe import CombineExperts, ExpertLinear, Route
from luce.models.ops.norms import LayerNorm, RmsNorm
from luce.models.reference import Reference
from luce.models.sources.synthetic import random_weights
from luce.pipeline import generate
from support.networks import MemoryWeights, linears, network_of_blocks
from support.targets import EACH_KIND, MEGAKERNELS, Target, logits_of, row_errors

WIDTH, HEAD, VOCAB = 256, 64, 96
# The first pass is too large for split-K on a GPU, and the others use it.
TOKENS, PASSES = [(7 * index) % VOCAB for index in range(96)], [84, 1, 11]
# With this many SMs, a GEMM of 2,048 inputs and 256 outputs splits K.
SPLITTING = "hardware.compute_units=24"


class Model(MemoryWeights):
    def linear(self, x, outputs, *, bias=False):
        return Linear(x, self.random(outputs, x.width, "F16"), self.vector(outputs) if bias else None)

    def vector(self, size):
        return self.floats(self.rng.uniform(0.5, 1.5, size))

    def norm(self, x, size=None, eps=1e-6):
        return RmsNorm(x, size or x.width, eps, self.vector(size or x.width))

    def stacked(self, count, outputs, inputs):
        kind = self.random(1, 32, "F16").type
        data = random_weights(self.rng, kind, count * outputs * inputs, inputs**-0.5)
        return self.add(data, (count, outputs, inputs), kind)

    def experts(self, x, routes, inputs, outputs):
        return ExpertLinear(x, routes, self.stacked(4, outputs, inputs))

    def batched_linear(self, x, groups, outputs):
        return BatchedLinear(x, self.stacked(groups, outputs, x.width // groups))

    def network(self, *sublayers, final_norm=None):
        table, head = self.floats(self.rng.standard_normal((VOCAB, WIDTH))), self.random(VOCAB, WIDTH, "F16")
        return network_of_blocks(table, final_norm or self.norm, linears(head), *sublayers)


def assert_matches_the_reference(target, model, network):
    with target.runner(network, model, *[] if target.is_cpu else [SPLITTING]) as runner:
        found = logits_of(runner, runner.new_sequence(), TOKENS, PASSES)
    assert row_errors(found, Reference(network, model).logits(TOKENS)).max() < 5e-3


def softcap_and_bias(model, x):
    """The two matrices differ only in their softcap, and have so many inputs that a GPU would split K for both."""
    wide = model.linear(x, 2048)
    capped = Softcap(model.linear(wide, WIDTH, bias=True), 0.5)
    return x + capped + model.linear(Scale(wide, 0.5), WIDTH, bias=True)


def test_a_gemm_with_a_softcap_is_not_split_although_its_twin_is():
    model = Model()
    network = model.network(lambda x: softcap_and_bias(model, x))
    # A fused kernel's header would repeat its GEMM's constants.
    config = Target("sm_90").config(SPLITTING, "kernels.gpu.fusion.max_tokens=0")
    headers = [text for text in generate(network, config).files.values() if "INPUTS = 2048" in text]
    assert sorted(("SOFTCAP = 0.5" in text, "SPLIT_K = 1;" in text) for text in headers) == [
        (False, False),
        (True, True),
    ]


@pytest.mark.parametrize("target", [*EACH_KIND, MEGAKERNELS[0], MEGAKERNELS[2]])
def test_dense_ops_in_the_body_and_in_the_head(target):
    model = Model()

    def elementwise(x):
        a, b = split(model.linear(model.norm(x), 2 * WIDTH), [HEAD, HEAD])
        mixed = silu(b) * gelu_tanh(a) + sigmoid(a) * softplus(model.linear(x, 4)) + Softcap(b, 0.7)
        mixed += ClampedSwiglu(b, a, SwigluClamp(0.5, 1.7, 1.0))
        return LearnedScale(x + RmsNorm(mixed, HEAD, 1e-3), model.vector(1))

    def swiglu_read_as_floats(x):
        gate, up = split(model.linear(x, 2 * WIDTH), [WIDTH, WIDTH])
        return x + silu(gate) * up

    def final_norm(x):
        x = LayerNorm(Scale(x, 2.0), 1e-5, model.vector(WIDTH), model.vector(WIDTH))
        return swiglu_read_as_floats(model.norm(model.norm(x, HEAD)))

    def layer_norm(x):
        return x + LayerNorm(model.linear(x, WIDTH, bias=True), 1e-5, model.vector(WIDTH))

    sublayers = [elementwise, layer_norm, swiglu_read_as_floats, lambda x: softcap_and_bias(model, x)]
    assert_matches_the_reference(target, model, model.network(*sublayers, final_norm=final_norm))


@pytest.mark.parametrize("target", EACH_KIND)
def test_attention_and_delta_net_on_inputs_that_their_kernels_cannot_absorb(target):
    model = Model()

    def attention(x):
        """q and k have different RoPEs, v has a norm with a weight, and the gate comes from another GEMM."""
        factors = model.vector(16)
        q = Rope(model.linear(x, WIDTH), HEAD, RopeConfig(100.0, 32, yarn=Yarn(4.0, 2.5, 9.25, 1.1)), factors)
        k = Rope(model.norm(model.linear(x, HEAD), HEAD), HEAD, RopeConfig(500.0, HEAD, interleaved=True))
        v = model.norm(model.linear(x, HEAD), HEAD)
        return x + Attention(q, k, v, HEAD) * sigmoid(model.linear(model.norm(x), WIDTH))

    def delta_net(x):
        """Its inputs come in another order, and no GEMM reads its output."""
        alpha, beta, z, qkv = split(model.linear(model.norm(x), 8 + 3 * WIDTH), [4, 4, WIDTH, 2 * WIDTH])
        weights = model.floats(model.rng.normal(0, 0.5, (2 * WIDTH, 4))), model.floats([-0.1] * 4), model.vector(4)
        return x + GatedDeltaNet(qkv, z, beta, alpha, 2, 4, HEAD, *weights, model.vector(HEAD), 1e-6)

    assert_matches_the_reference(target, model, model.network(attention, delta_net))


@pytest.mark.parametrize("target", EACH_KIND)
def test_latent_attention_in_the_form_of_deepseek_v4_and_on_inputs_that_it_cannot_absorb(target):
    model, rope = Model(), RopeConfig(100.0, HEAD, interleaved=True)

    def whole_row_as_value(x):
        """It also has a window, sinks, a norm over the whole row, and an output projection in two groups."""
        q, q_rope = split(model.linear(x, 4 * 128), [HEAD, HEAD])
        latent, k_rope = split(model.norm(model.linear(x, 128)), [HEAD, HEAD])
        options = {"rope_in_value": True, "window": 20, "sinks": model.vector(4)}
        attended = LatentAttention(q, Rope(q_rope, HEAD, rope), latent, Rope(k_rope, HEAD, rope), 0.1, **options)
        return x + model.batched_linear(attended, 2, WIDTH // 2)

    def unabsorbed(x):
        """Only the key is rotated, the latent's norm has no weight, and the batched GEMM's groups are not aligned."""
        _, narrow = split(model.linear(x, 2 * 72), [8, 64])
        latent, k_rope = RmsNorm(model.linear(x, 128), 128, 1e-6), Rope(model.linear(x, HEAD), HEAD, rope)
        return x + LatentAttention(model.batched_linear(narrow, 2, 128), model.linear(x, 2 * HEAD), latent, k_rope, 0.1)

    assert_matches_the_reference(target, model, model.network(whole_row_as_value, unabsorbed))


@pytest.mark.parametrize("target", EACH_KIND)
def test_experts_with_every_combination_of_norms_and_shared_expert(target):
    """Each mixture routes on the token's embedding, so that no rounding tips a choice."""
    model = Model()

    def mixtures(x):
        routes = [Route(split(x, [4, WIDTH - 4])[0], top_k) for top_k in (2, 3)]
        total = x
        for index, (routed_norm, shared_norm) in enumerate(product([True, False], [False, True, None])):
            chosen = routes[index % 2]  # Two routings are in use at once, and each serves several mixtures.
            hidden = gelu_tanh(model.experts(x, chosen, WIDTH, 64))
            output = CombineExperts(model.experts(hidden, chosen, 64, WIDTH), chosen)
            if routed_norm:
                output = model.norm(output)
            if shared_norm is not None:
                shared = model.linear(x, WIDTH) * sigmoid(model.linear(x, 1))
                output = (model.norm(shared) if shared_norm else shared) + output
            total = output + total
        return total

    assert_matches_the_reference(target, model, model.network(mixtures))
