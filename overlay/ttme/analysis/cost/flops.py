"""Count floating-point operations from a model's config.json. docs/results.md derives the formula."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

FloatArray = NDArray[np.float64]

# Each has grouped-query attention and gated MLPs of three matrices.
DENSE_MODEL_TYPES = ("llama", "ministral3", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "smollm3")
MOE_MODEL_TYPES = ("gpt_oss", "mixtral", "qwen3_moe")


@dataclass(frozen=True)
class Architecture:
    """The dimensions of a transformer that determine its FLOPs."""

    layer_weight_count: int  # the layer weights that are active for one token
    head_weight_count: int  # the weights of the output projection
    attention_width: int  # query heads x head size
    full_layer_count: int
    sliding_layer_count: int
    window_size: int

    @classmethod
    def from_config(cls, config: dict[str, Any] | None) -> Self | None:
        """Return the architecture of `config`, or None if the formula is not known to apply to it."""
        config = (config or {}).get("text_config") or config  # a multimodal model nests its text model
        if not config or config.get("model_type") not in (*DENSE_MODEL_TYPES, *MOE_MODEL_TYPES):
            return None
        try:
            hidden = int(config["hidden_size"])
            heads = int(config["num_attention_heads"])
            layers = int(config["num_hidden_layers"])
            sliding = _count_sliding_layers(config)
            head_size = int(config.get("head_dim") or hidden // heads)
            projections = 2 * hidden * head_size * (heads + int(config.get("num_key_value_heads") or heads))
            return cls(
                layer_weight_count=layers * (projections + _count_mlp_weights(config, hidden)),
                head_weight_count=hidden * int(config["vocab_size"]),
                attention_width=heads * head_size,
                full_layer_count=layers - sliding,
                sliding_layer_count=sliding,
                window_size=int(config["sliding_window"]) if sliding else 0,
            )
        except (KeyError, TypeError, ValueError, ZeroDivisionError):
            return None

    def count_attention_flops(self, lengths: FloatArray) -> FloatArray:
        """Return the FLOPs of causal attention (scores and weighted sums) for sequences of `lengths` tokens."""
        windowed = np.minimum(lengths, self.window_size)
        sliding_pairs = windowed * (windowed + 1) / 2 + (lengths - windowed) * self.window_size
        pairs = self.full_layer_count * lengths * (lengths + 1) / 2 + self.sliding_layer_count * sliding_pairs
        return 4 * self.attention_width * pairs

    def count_inference_flops(
        self, prompt_tokens: ArrayLike, cached_tokens: ArrayLike, reply_tokens: ArrayLike
    ) -> FloatArray:
        """Return the FLOPs of each call. `cached_tokens` are not recomputed, but later tokens attend to them."""
        start = np.asarray(cached_tokens, float)
        generated = np.asarray(reply_tokens, float)
        end = np.asarray(prompt_tokens, float) + generated
        linear = 2 * self.layer_weight_count * (end - start) + 2 * self.head_weight_count * generated
        return linear + self.count_attention_flops(end) - self.count_attention_flops(start)

    def count_training_flops(
        self,
        lengths: ArrayLike,
        is_lora: bool,
        reference_passes: int,
        shared_lengths: ArrayLike = 0,
        unscored_lengths: ArrayLike = 0,
    ) -> float:
        """Return the FLOPs of one update. A backward pass costs two forward passes, minus weight gradients with LoRA.

        A sequence's first `shared_lengths` tokens skip the layers, and its first `unscored_lengths` the output layer.
        """
        tokens, start = np.asarray(lengths, float), np.asarray(shared_lengths, float)
        scored_tokens = tokens - np.asarray(unscored_lengths, float)
        linear = 2 * (self.layer_weight_count * (tokens - start) + self.head_weight_count * scored_tokens).sum()
        attention = (self.count_attention_flops(tokens) - self.count_attention_flops(start)).sum()
        return float(((2 if is_lora else 3) + reference_passes) * linear + (3 + reference_passes) * attention)


def _count_mlp_weights(config: dict[str, Any], hidden_size: int) -> int:
    if config["model_type"] in DENSE_MODEL_TYPES:
        return 3 * hidden_size * int(config["intermediate_size"])
    if config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1:
        raise ValueError("mlp_only_layers or decoder_sparse_step mixes dense and mixture-of-experts layers")
    experts = int(config.get("num_experts") or config["num_local_experts"])
    width = int(config["moe_intermediate_size" if config["model_type"] == "qwen3_moe" else "intermediate_size"])
    return hidden_size * experts + int(config["num_experts_per_tok"]) * 3 * hidden_size * width


def _count_sliding_layers(config: dict[str, Any]) -> int:
    if layer_types := config.get("layer_types"):
        if not set(layer_types) <= {"full_attention", "sliding_attention"}:
            raise ValueError(f"unsupported layer_types: {layer_types}")
        return layer_types.count("sliding_attention")
    if config["model_type"] in ("ministral3", "mistral", "mixtral", "phi3") and config.get("sliding_window"):
        return int(config["num_hidden_layers"])
    if config["model_type"] == "gpt_oss" or config.get("use_sliding_window"):
        raise ValueError("the model uses a sliding window, but layer_types is missing")
    return 0
