"""The scorer's build: a model's first layers, with block-sparse attention, and the ops that score a window's tokens."""

from dataclasses import replace
from itertools import count
from math import ceil
from pathlib import Path

from luce.codegen.fusion.attention import AttentionInputs
from luce.codegen.generate import generate_program
from luce.codegen.plan import PAGE_TOKENS, ceil_div, round_up
from luce.codegen.portable import Portable, Scratch
from luce.codegen.program import BODY, Program
from luce.codegen.project import Project, verbatim
from luce.conf.compose import load_config
from luce.conf.other_device import other_device, with_hardware_of
from luce.conf.schema import BatchConfig, Config
from luce.conf.schema.context import KvConfig, KvFlashConfig, PflashConfig
from luce.errors import LuceError
from luce.models.graph import Dtype, Value
from luce.models.network import Network
from luce.models.ops.attention import Attention
from luce.models.ops.latent_attention import LatentAttention

TEMPLATES = Path(__file__).parent / "templates"
# The tokens of a cell, which is the unit that is ranked.
CELL = 32
# The tokens that a window repeats from the one before it.
LEAD = 64
# The tokens of the question, with its chat markup.
QUESTION = 128
# One 64-bit mask says which blocks of a window a token attends to.
MAX_BLOCKS = 64
# A cell's score also counts this many tokens on either side, so that a fact on its edge keeps both cells.
MARGIN = 8
# The length of the longest text.
MAX_TOKENS = 2**20
ORDER = "order"


def scorer_config(config: Config) -> Config:
    """Makes the scorer's own config, whose context holds one window and the question."""
    name = config.pflash.scorer or config.model.scorer
    own = load_config([f"model={name}", "draft=none", "hardware=cpu", f"model.synthetic={config.model.synthetic}"])
    tokens = round_up(max(config.batch.tokens, QUESTION), _block_tokens(config.pflash))
    own = replace(
        own,
        hardware=config.hardware,
        kernels=config.kernels,
        toolchain=config.toolchain,
        batch=BatchConfig(tokens=tokens, outputs=1, tree_tokens=QUESTION),
        kv=KvConfig(context=config.pflash.window + QUESTION),
        kvflash=KvFlashConfig(),
        pflash=config.pflash,
        choices={},  # Otherwise it would be remembered as the user's model
    )
    if not config.pflash.device:
        return own
    device = other_device(config, config.pflash.device, "pflash.device")
    return with_hardware_of(replace(own, pflash=replace(own.pflash, device=device.label)), device)


def scorer_project(network: Network, config: Config) -> Project:
    return generate_program(scorer_program(network, config), config)


def scorer_program(network: Network, config: Config) -> Program:
    """`config` is the scorer's own. The program has no LM head, and a pass with an output asks it for the ranking."""
    settings = config.pflash
    if settings.window + QUESTION > network.trained_context:
        limit = (network.trained_context - QUESTION) // PAGE_TOKENS * PAGE_TOKENS
        raise LuceError(
            f"the scorer was trained on {network.trained_context} tokens; set pflash.window={limit} or less"
        )
    if any(network.find(LatentAttention)):
        raise LuceError("a scorer cannot have latent attention, whose heads have no keys; choose another pflash.scorer")
    global_layers = [op for op in network.find(Attention) if _can_score(op)]
    if not global_layers:
        raise LuceError("the scorer has no attention layer that sees all of a text; choose another pflash.scorer")
    scored = ceil(settings.layers * len(global_layers))
    head_counts = {op.heads for op in global_layers[:scored]}
    if len(head_counts) > 1:
        raise LuceError("the scorer's layers differ in their number of heads; choose another pflash.scorer")

    program = Program(network, files=verbatim("portable/*.h", folder=TEMPLATES))
    body, layers = program.stage(BODY), count()

    def score_attention(op: Value) -> Value:
        if not isinstance(op, Attention) or not _can_score(op) or (layer := next(layers)) >= scored:
            return op
        body.effects += _scoring_ops(op, layer, settings)
        if not settings.alpha or layer == scored - 1:
            return op
        means, block_mask = _block_selection(op, layer, settings)
        body.effects.append(means)
        return replace(op, block_mask=block_mask, block_tokens=_block_tokens(settings))

    # Only the scoring ops have effects, so whatever follows the last of them is never computed.
    network.layer_outputs(network.embedding(), rewrite=score_attention)
    pooling, body.exports[ORDER] = _ranking(head_counts.pop(), config)
    body.effects.append(pooling)
    return program


def _can_score(op: Attention) -> bool:
    return op.writes_kv and not op.window


def _block_tokens(settings: PflashConfig) -> int:
    return round_up(ceil_div(settings.window, MAX_BLOCKS), PAGE_TOKENS)


def _probabilities(name: str, heads: int, settings: PflashConfig) -> Scratch:
    return Scratch(name, 4 * settings.queries * heads * (settings.window + QUESTION))


def _keys(op: Attention, layer: int, settings: PflashConfig) -> Scratch:
    return Scratch(f"scorer keys {layer}", 4 * op.kv_heads * (settings.window + QUESTION) * op.head_dim)


def _head_constants(op: Attention, settings: PflashConfig) -> dict[str, object]:
    """Returns the constants of templates/portable/scorer_heads.h."""
    inputs = AttentionInputs.of(op)
    shape = {"heads": op.heads, "kv_heads": op.kv_heads, "dim": op.head_dim, "eps": inputs.eps}
    return {**shape, "rotary": inputs.rotary, "capacity": settings.window + QUESTION, "block": _block_tokens(settings)}


def _scoring_ops(op: Attention, layer: int, settings: PflashConfig) -> list[Value]:
    inputs, constants, keys = AttentionInputs.of(op), _head_constants(op, settings), _keys(op, layer, settings)
    store_keys = Portable("store_keys", constants, {"k": inputs.k, "keys": keys, "k_norm": inputs.k_norm}, warps=1)
    scores = Portable(
        "attention_scores",
        {**constants, "queries": settings.queries, "is_first": layer == 0},
        {
            "q": inputs.q,
            "keys": keys.read_only,
            "q_norm": inputs.q_norm,
            "logits": _probabilities("scorer logits", op.heads, settings),
            "weights": _probabilities("scorer weights", op.heads, settings),
        },
        warps=8,
        shared_bytes=4 * op.head_dim,
    )
    return [store_keys, scores]


def _block_selection(op: Attention, layer: int, settings: PflashConfig) -> tuple[Value, Value]:
    """Returns the op that stores each block's mean key, and the op that gives attention its block mask."""
    inputs, constants = AttentionInputs.of(op), _head_constants(op, settings)
    means = Scratch(f"scorer means {layer}", 4 * op.kv_heads * MAX_BLOCKS * op.head_dim)
    rope = {"frequency_factors": inputs.frequency_factors}
    block_means = Portable(
        "block_means", constants, {"keys": _keys(op, layer, settings).read_only, "means": means, **rope}
    )
    block_mask = Portable(
        "select_blocks",
        {**constants, "alpha": settings.alpha},
        {"q": inputs.q, "means": means.read_only, "q_norm": inputs.q_norm, **rope},
        size=op.kv_heads,
        element=Dtype.BLOCK_MASK,
        warps=2,
        shared_bytes=4 * (op.head_dim + 2 * MAX_BLOCKS),
    )
    return block_means, block_mask


def _ranking(heads: int, config: Config) -> tuple[Value, Value]:
    """Returns the op that scores a window's cells, and the op that lists all cells from the best to the worst."""
    settings, max_cells = config.pflash, MAX_TOKENS // CELL
    cells = {"cell": CELL, "lead": LEAD, "max_cells": max_cells}
    window = {"heads": heads, "queries": settings.queries, "capacity": settings.window + QUESTION, "margin": MARGIN}
    scores = Scratch("cell scores", 4 * max_cells)
    weights = _probabilities("scorer weights", heads, settings).read_only
    pooling = Portable("pool_scores", cells | window, {"weights": weights, "scores": scores})
    # The list is one flat array, which runs through the rows of all the tokens that a batch may have.
    order = Portable("rank_cells", cells, {"scores": scores.read_only}, size=ceil_div(max_cells, config.batch.tokens))
    return pooling, order
