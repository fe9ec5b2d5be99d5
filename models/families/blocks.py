"""The runs of ops that families share."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from luce.errors import LuceError
from luce.models.families.parts import Parts, inconsistent
from luce.models.ops import Attention, Embed, Mtp, Network, Norm, Op, Product, Rope, SwiGlu, Tensor, Value

# The ops of one of a layer's branches, from its number.
Branch = Callable[[int], Sequence[Op]]


def product(x: Value, weights: tuple[Tensor, ...], name: str) -> Product:
    return Product(x, weights, Value(name, sum(matrix.outputs for matrix in weights)))


def project_in(parts: Parts, weights: tuple[Tensor, ...]) -> Product:
    """The start of a branch: from the normalised hidden state. Values of one name share their memory."""
    return product(Value("normed", parts.width), weights, "projected")


def project_out(parts: Parts, layer: int, role: str, x: Value) -> Product:
    """The end of a branch: to what the next Norm adds to the hidden state."""
    return product(x, (parts.weight(layer, role, parts.width, x.width),), "branch")


def attention(
    parts: Parts,
    layer: int,
    *,
    adjacent_rope: bool = False,
    head_norms: bool = False,
    gated: bool = False,
    local: bool = False,
    head_gates: bool = False,
    keys_as_values: bool = False,
    merged: bool = False,
) -> tuple[Product, Attention, Product]:
    """A `local` layer has a sliding window, and may have its own size of head and its own RoPE.

    `merged` is whether the family's files usually join q, k and v.
    """

    def own(key: str, default: int) -> int:
        usual = parts.count(key, default=default)
        return parts.count(f"{key}_swa", default=usual) if local else usual

    heads = parts.count("attention.head_count", layer=layer)
    kv_heads = parts.count("attention.head_count_kv", default=heads, layer=layer)
    head_dim = own("attention.key_length", parts.width // heads)
    rope_dims = own("rope.dimension_count", head_dim)
    base = parts.real("rope.freq_base", least=1.0, most=1e12, default=1e4)
    if local:
        base = parts.real("rope.freq_base_swa", least=1.0, most=1e12, default=base)
    if heads % kv_heads:
        raise inconsistent(f"{heads} query heads cannot share {kv_heads} key heads")
    if own("attention.value_length", head_dim) != head_dim:
        raise inconsistent("its key heads and value heads differ in size")
    if rope_dims % 2 or rope_dims > head_dim:
        raise inconsistent(f"RoPE cannot turn {rope_dims} values of a head of {head_dim}")

    queries, keys = heads * head_dim, kv_heads * head_dim
    rows = {"attn_q": 2 * queries if gated else queries, "attn_k": keys} | ({} if keys_as_values else {"attn_v": keys})
    gates = [parts.weight(layer, "attn_gate", heads, parts.width)] if head_gates else []
    qkv = project_in(parts, (*parts.stacked(layer, "attn_qkv", rows, usually=merged), *gates))
    attend = Attention(
        x=qkv.out,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope=Rope(base, rope_dims, adjacent_rope),
        gated=gated,
        q_norm=parts.weight(layer, "attn_q_norm", head_dim) if head_norms else None,
        k_norm=parts.weight(layer, "attn_k_norm", head_dim) if head_norms else None,
        eps=parts.eps,
        out=Value("mixed", queries),
        window=parts.count("attention.sliding_window") if local else None,
        keys_as_values=keys_as_values,
        head_gates=head_gates,
    )
    return qkv, attend, project_out(parts, layer, "attn_output", attend.out)


def gate_and_up(parts: Parts, layer: int, width: int, suffix: str = "") -> tuple[Tensor, ...]:
    return tuple(parts.weight(layer, f"ffn_{role}{suffix}", width, parts.width) for role in ("gate", "up"))


def feed_forward(parts: Parts, layer: int, *, gelu: bool = False, merged: bool = False) -> list[Op]:
    """When `merged`, ffn_up holds the gate's rows before its own."""
    width = parts.count("feed_forward_length", layer=layer)
    weights = (parts.weight(layer, "ffn_up", 2 * width, parts.width),) if merged else gate_and_up(parts, layer, width)
    gate_up = project_in(parts, weights)
    gate = SwiGlu(gate_up.out, Value("mixed", width), gelu=gelu)
    return [gate_up, gate, project_out(parts, layer, "ffn_down", gate.out)]


def decoder(
    parts: Parts,
    mixer: Branch,
    *,
    ffn: Branch | None = None,
    ffn_norm: str = "ffn_norm",
    mtp_mixer: Branch | None = None,
) -> Network:
    """A pre-norm decoder: each layer adds `mixer(layer)` to the hidden state, then `ffn(layer)` or a SwiGLU block."""
    hidden, normed, branch = (Value(name, parts.width) for name in ("hidden", "normed", "branch"))

    def norm(name: str, added: Value | None = branch) -> Norm:
        return Norm(hidden, added, parts.tensor(f"{name}.weight", parts.width), parts.eps, normed)

    def block(layer: int, mix: Branch, added: Value | None) -> list[Op]:
        ops = [norm(f"blk.{layer}.attn_norm", added), *mix(layer), norm(f"blk.{layer}.{ffn_norm}")]
        return [*ops, *(ffn(layer) if ffn else feed_forward(parts, layer))]

    def own_table(name: str, otherwise: Tensor) -> Tensor:
        return parts.tensor(f"{name}.weight", *otherwise.shape) if parts.has(f"{name}.weight") else otherwise

    def mtp(layer: int, mix: Branch) -> Mtp:
        own = f"blk.{layer}.nextn"
        logits = product(normed, (own_table(f"{own}.shared_head_head", output),), "logits")
        return Mtp(
            embed=Embed(own_table(f"{own}.embed_tokens", table), Value("embedded", parts.width)),
            token_norm=parts.weight(layer, "nextn.enorm", parts.width),
            state_norm=parts.weight(layer, "nextn.hnorm", parts.width),
            fuse=parts.weight(layer, "nextn.eh_proj", parts.width, 2 * parts.width),
            body=tuple(block(layer, mix, None)),
            head=(norm(f"{own}.shared_head_norm"), logits),
        )

    table = parts.tensor("token_embd.weight", parts.vocab, parts.width)
    body: list[Op] = [Embed(table, hidden)]
    for layer in range(parts.layers):
        body += block(layer, mixer, branch if layer else None)
    output = own_table("output", table)
    head = (norm("output_norm"), product(normed, (output,), "logits"))
    network = Network(tuple(body), head, parts.count("context_length"))
    if mtp_mixer and parts.blocks > parts.layers:
        with suppress(LuceError):  # the answers do not depend on it
            return replace(network, mtp=mtp(parts.layers, mtp_mixer))
    return network
