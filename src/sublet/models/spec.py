"""The shape of a decoder, and where each of a checkpoint's modules goes in the engine.

The engine's unit of weight is a site: one matrix or one norm. Modules that read the same input
share a site, so that `3.qkv` holds the rows of layer 3's q_proj, k_proj and v_proj. A layer
with experts has `3.router`, and for its expert 5 `3.5.gate_up` and `3.5.down`.
"""

import math
from typing import NamedTuple

import msgspec

EMBED, FINAL_NORM, HEAD = "embed", "norm", "head"
ROUTER = "router"


class Module(NamedTuple):
    site: str
    start: int  # its first row in the site's matrix
    shape: tuple[int, ...]  # (outputs, inputs), or (width,) for a norm
    has_bias: bool = False


class Experts(msgspec.Struct, frozen=True, kw_only=True):
    layers: tuple[int, ...]  # those that have experts in place of one MLP
    count: int  # in each of them
    per_token: int
    mlp_size: int
    normalised: bool  # the weights of a token's experts are made to add up to 1


class Multipliers(msgspec.Struct, frozen=True, kw_only=True):
    embedding: float = 1.0
    query: float = 1.0  # besides the usual division by the root of the head size
    residual: float = 1.0  # of what each block adds to the hidden state
    logits: float = 1.0


class Foreign(msgspec.Struct, frozen=True, tag="foreign"):
    """All that we know of a model that only vLLM runs."""

    family: str
    vocab_size: int
    max_positions: int
    quantisation: str | None


class Architecture(msgspec.Struct, frozen=True, kw_only=True, tag="decoder"):
    family: str  # the checkpoint's model_type
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    max_positions: int
    rope_frequencies: tuple[float, ...]  # radians a position for each pair, scaling applied
    rope_settings: tuple[tuple[str, str | float], ...] = ()  # what gives those, in config.json
    windows: tuple[int, ...]  # the tokens that each layer attends to; 0 for all
    tied_head: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool
    experts: Experts | None = None
    multipliers: Multipliers = Multipliers()

    def parameters(self) -> int:
        """All the model's weights, biases aside. A tied head counts once."""
        total = sum(math.prod(module.shape) for module in self.modules().values())
        return total - self.tied_head * self.vocab_size * self.hidden_size

    def active_parameters(self) -> int:
        """The matrix weights that one token is multiplied by, without the head."""
        attention = [module.shape for module in self._attention_modules().values()]
        total = self.layers * sum(math.prod(shape) for shape in attention if len(shape) == 2)
        for layer in range(self.layers):
            if self.experts and layer in self.experts.layers:
                total += self.experts.count * self.hidden_size
                total += self.experts.per_token * 3 * self.experts.mlp_size * self.hidden_size
            else:
                total += 3 * self.mlp_size * self.hidden_size
        return total

    def modules(self, routed: bool = True) -> dict[str, Module]:
        """Every module by its name in a Checkpoint, in order. A tied head is listed too.

        Without `routed`, routers and experts are left out.
        """
        table = (self.vocab_size, self.hidden_size)
        modules = {"model.embed_tokens": Module(EMBED, 0, table)}
        for layer in range(self.layers):
            parts = self._attention_modules()
            if not self.experts or layer not in self.experts.layers:
                parts |= self._mlp_modules("mlp.", "", self.mlp_size)
            elif routed:
                parts |= self._routed_modules(self.experts)
            for name, module in parts.items():
                site = f"{layer}.{module.site}"
                modules[f"model.layers.{layer}.{name}"] = module._replace(site=site)
        modules["model.norm"] = Module(FINAL_NORM, 0, (self.hidden_size,))
        modules["lm_head"] = Module(HEAD, 0, table)
        return modules

    def _attention_modules(self) -> dict[str, Module]:
        hidden = self.hidden_size
        q, kv = self.heads * self.head_size, self.kv_heads * self.head_size
        head_norms = {
            "self_attn.q_norm": Module("q_norm", 0, (self.head_size,)),
            "self_attn.k_norm": Module("k_norm", 0, (self.head_size,)),
        }
        return {
            "input_layernorm": Module("attention_norm", 0, (hidden,)),
            "self_attn.q_proj": Module("qkv", 0, (q, hidden), self.qkv_bias),
            "self_attn.k_proj": Module("qkv", q, (kv, hidden), self.qkv_bias),
            "self_attn.v_proj": Module("qkv", q + kv, (kv, hidden), self.qkv_bias),
            **(head_norms if self.qk_norm else {}),
            "self_attn.o_proj": Module("out", 0, (hidden, q), self.out_bias),
            "post_attention_layernorm": Module("mlp_norm", 0, (hidden,)),
        }

    def _mlp_modules(self, name: str, site: str, size: int) -> dict[str, Module]:
        hidden = self.hidden_size
        return {
            f"{name}gate_proj": Module(f"{site}gate_up", 0, (size, hidden), self.mlp_bias),
            f"{name}up_proj": Module(f"{site}gate_up", size, (size, hidden), self.mlp_bias),
            f"{name}down_proj": Module(f"{site}down", 0, (hidden, size), self.mlp_bias),
        }

    def _routed_modules(self, experts: Experts) -> dict[str, Module]:
        modules = {"mlp.gate": Module(ROUTER, 0, (experts.count, self.hidden_size))}
        for expert in range(experts.count):
            modules |= self._mlp_modules(f"mlp.experts.{expert}.", f"{expert}.", experts.mlp_size)
        return modules
