"""The runs of ops that families share."""

from collections.abc import Callable

from luce.models.families.parts import Parts, inconsistent
from luce.models.ops import Attention, Embed, Network, Norm, Op, Product, Rope, SwiGlu, Tensor, Value

Mixer = Callable[[int], list[Op]]


def product(x: Value, weights: tuple[Tensor, ...], name: str) -> Product:
    return Product(x, weights, Value(name, sum(matrix.shape[0] for matrix in weights)))


def project_in(parts: Parts, weights: tuple[Tensor, ...]) -> Product:
    """The start of a branch: from the normalised hidden state. Values of one name share their memory."""
    return product(Value("normed", parts.width), weights, "projected")


def project_out(parts: Parts, layer: int, role: str, x: Value) -> Product:
    """The end of a branch: to what the next Norm adds to the hidden state."""
    return product(x, (parts.weight(layer, role, parts.width, x.width),), "branch")


def attention(
    parts: Parts, layer: int, *, adjacent_rope: bool = False, head_norms: bool = False, gated: bool = False
) -> list[Op]:
    heads = parts.count("attention.head_count", layer=layer)
    kv_heads = parts.count("attention.head_count_kv", default=heads, layer=layer)
    head_dim = parts.count("attention.key_length", default=parts.width // heads)
    rope_dims = parts.count("rope.dimension_count", default=head_dim)
    if heads % kv_heads:
        raise inconsistent(f"{heads} query heads cannot share {kv_heads} key heads")
    if parts.count("attention.value_length", default=head_dim) != head_dim:
        raise inconsistent("its key heads and value heads differ in size")
    if rope_dims % 2 or rope_dims > head_dim:
        raise inconsistent(f"RoPE cannot turn {rope_dims} values of a head of {head_dim}")

    queries, keys = heads * head_dim, kv_heads * head_dim
    rows = {"attn_q": 2 * queries if gated else queries, "attn_k": keys, "attn_v": keys}
    qkv = project_in(parts, parts.stacked(layer, "attn_qkv", rows))
    attend = Attention(
        x=qkv.out,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope=Rope(parts.real("rope.freq_base", least=1.0, most=1e12, default=1e4), rope_dims, adjacent_rope),
        gated=gated,
        q_norm=parts.weight(layer, "attn_q_norm", head_dim) if head_norms else None,
        k_norm=parts.weight(layer, "attn_k_norm", head_dim) if head_norms else None,
        eps=parts.eps,
        out=Value("mixed", queries),
    )
    return [qkv, attend, project_out(parts, layer, "attn_output", attend.out)]


def feed_forward(parts: Parts, layer: int) -> list[Op]:
    width = parts.count("feed_forward_length", layer=layer)
    weights = tuple(parts.weight(layer, role, width, parts.width) for role in ("ffn_gate", "ffn_up"))
    gate_up = project_in(parts, weights)
    gate = SwiGlu(gate_up.out, Value("mixed", width))
    return [gate_up, gate, project_out(parts, layer, "ffn_down", gate.out)]


def decoder(parts: Parts, mixer: Mixer, *, ffn_norm: str = "ffn_norm") -> Network:
    """A pre-norm decoder: each layer adds `mixer(layer)` to the hidden state, then a SwiGLU block."""
    hidden, normed, branch = (Value(name, parts.width) for name in ("hidden", "normed", "branch"))

    def norm(name: str, added: Value | None = branch) -> Norm:
        return Norm(hidden, added, parts.tensor(f"{name}.weight", parts.width), parts.eps, normed)

    table = parts.tensor("token_embd.weight", parts.vocab, parts.width)
    body: list[Op] = [Embed(table, hidden)]
    for layer in range(parts.layers):
        body += [norm(f"blk.{layer}.attn_norm", branch if layer else None), *mixer(layer)]
        body += [norm(f"blk.{layer}.{ffn_norm}"), *feed_forward(parts, layer)]
    output = parts.tensor("output.weight", *table.shape) if parts.has("output.weight") else table
    head = (norm("output_norm"), product(normed, (output,), "logits"))
    return Network(tuple(body), head, parts.count("context_length"))
