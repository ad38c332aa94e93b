"""The model shapes and weight types that are measured."""

from dataclasses import dataclass, replace

BITS_PER_WEIGHT = {"f16": 16.0, "bf16": 16.0, "q8_0": 8.5, "q4_0": 4.5}
QUANTISED_TYPES = ("q8_0", "q4_0")
HEAD_DIM = 64


@dataclass(frozen=True)
class Tensor:
    checkpoint_name: str
    gguf_name: str
    dimensions: tuple[int, ...]


@dataclass(frozen=True)
class Shape:
    """A Llama whose output head is tied to its embedding."""

    name: str
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    vocab_size: int
    special_tokens: int
    merges: int
    context: int
    rope_theta: float
    thinning: int  # What thin() divides by; the result should still overflow the caches.

    def tensors(self) -> list[Tensor]:
        hidden, mlp = self.hidden_size, self.mlp_size
        query, key = self.heads * HEAD_DIM, self.kv_heads * HEAD_DIM
        in_layer = [
            ("input_layernorm", "attn_norm", (hidden,)),
            ("self_attn.q_proj", "attn_q", (query, hidden)),
            ("self_attn.k_proj", "attn_k", (key, hidden)),
            ("self_attn.v_proj", "attn_v", (key, hidden)),
            ("self_attn.o_proj", "attn_output", (hidden, query)),
            ("post_attention_layernorm", "ffn_norm", (hidden,)),
            ("mlp.gate_proj", "ffn_gate", (mlp, hidden)),
            ("mlp.up_proj", "ffn_up", (mlp, hidden)),
            ("mlp.down_proj", "ffn_down", (hidden, mlp)),
        ]
        return [
            Tensor("model.embed_tokens.weight", "token_embd.weight", (self.vocab_size, hidden)),
            Tensor("model.norm.weight", "output_norm.weight", (hidden,)),
            *(
                Tensor(f"model.layers.{layer}.{name}.weight", f"blk.{layer}.{gguf}.weight", sizes)
                for layer in range(self.layers)
                for name, gguf, sizes in in_layer
            ),
        ]

    def packed_bytes(self, weight_type: str) -> int:
        """Matrices in the type, and vectors as floats."""
        return sum(
            int(sizes[0] * sizes[1] * BITS_PER_WEIGHT[weight_type] / 8)
            if len(sizes) == 2
            else sizes[0] * 4
            for sizes in (tensor.dimensions for tensor in self.tensors())
        )

    def kv_bytes(self, tokens: int) -> int:
        """F16 keys and values."""
        return tokens * self.layers * self.kv_heads * HEAD_DIM * 2 * 2

    def thin(self) -> "Shape":
        """Fewer of the same layers, and an output head in proportion: quick to try settings on."""
        return replace(
            self,
            name=f"{self.name}-thin",
            layers=self.layers // self.thinning,
            vocab_size=self.vocab_size // self.thinning,
        )

    def kv_donor(self) -> "Shape":
        """Has the same KV cache and next to no weights, so it fills a deep cache quickly."""
        return replace(
            self,
            name=f"{self.name}-donor",
            hidden_size=64,
            mlp_size=64,
            heads=self.kv_heads,
            vocab_size=1024,
        )


SMALL = Shape(
    name="smollm2-135m",
    layers=30,
    hidden_size=576,
    mlp_size=1536,
    heads=9,
    kv_heads=3,
    vocab_size=49152,
    special_tokens=17,
    merges=48900,
    context=8192,
    rope_theta=100000.0,
    thinning=2,
)
LARGE = Shape(
    name="llama-3.2-1b",
    layers=16,
    hidden_size=2048,
    mlp_size=8192,
    heads=32,
    kv_heads=8,
    vocab_size=128256,
    special_tokens=256,
    merges=280147,
    context=131072,
    rope_theta=500000.0,
    thinning=8,
)
SHAPES = {shape.name: shape for shape in (SMALL, LARGE)}
