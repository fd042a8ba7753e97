"""Which models the local back end supports, and the memory and disk that it needs, from config.json alone."""

from dataclasses import dataclass
from typing import Any, Self

from ttme.exceptions import TtmeError
from ttme.training.types import LORA_RANK

# Dense decoders with separate projections, and logits that are the output layer's result with no further transform.
SUPPORTED_MODEL_TYPES = ("llama", "mistral", "olmo2", "qwen2", "qwen3", "smollm3")
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
OUTPUT_LAYER = "lm_head"

MAX_CPU_PACK_TOKENS = 8192  # on a CPU, a pack of several replies materializes its attention masks
CPU_CHUNK_LOGITS = 2**24
GPU_CHUNK_LOGITS = 2**28
RUNTIME_BYTES = 2**30  # PyTorch itself, or its CUDA context
TINKER_HINT = "train it on a Tinker-API server with --set training.backend=tinker or --set training.url=URL"


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """The dimensions that determine the cost of training a model."""

    layer_count: int
    hidden_size: int
    mlp_size: int
    query_size: int  # over all heads
    key_size: int
    vocabulary_size: int
    has_tied_embeddings: bool

    @classmethod
    def from_config(cls, config: dict[str, Any], context_window: int) -> Self:
        """Raise TtmeError if the local back end cannot train this model on sequences of `context_window` tokens."""
        model_type = config.get("model_type")
        is_quantized = bool(config.get("quantization_config"))
        if model_type not in SUPPORTED_MODEL_TYPES or is_quantized:
            raise TtmeError(
                f"training.backend=local supports unquantized models of type {', '.join(SUPPORTED_MODEL_TYPES)}, "
                f"and this model is {'quantized ' * is_quantized}{model_type}: {TINKER_HINT}."
            )
        window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
        if window and window < context_window:
            raise TtmeError(
                f"training.backend=local has no sliding-window attention, and this model's sliding_window={window} "
                f"is below context={context_window}. Pass --set context={window}, or {TINKER_HINT}."
            )
        head_count = config["num_attention_heads"]
        head_size = config.get("head_dim") or config["hidden_size"] // head_count
        return cls(
            layer_count=config["num_hidden_layers"],
            hidden_size=config["hidden_size"],
            mlp_size=config["intermediate_size"],
            query_size=head_count * head_size,
            key_size=(config.get("num_key_value_heads") or head_count) * head_size,
            vocabulary_size=config["vocab_size"],
            has_tied_embeddings=config.get("tie_word_embeddings", model_type == "smollm3"),
        )

    @property
    def target_modules(self) -> list[str]:
        """Tinker's default modules. A tied output layer is excluded: merging it would change the input embedding."""
        return [*PROJECTIONS] if self.has_tied_embeddings else [*PROJECTIONS, OUTPUT_LAYER]

    @property
    def parameter_count(self) -> int:
        layer = 2 * (self.query_size + self.key_size) + 3 * self.mlp_size
        embeddings = self.vocabulary_size * (1 if self.has_tied_embeddings else 2)
        return self.hidden_size * (self.layer_count * layer + embeddings)

    @property
    def adapter_parameter_count(self) -> int:
        layer = 7 * self.hidden_size + 2 * (self.query_size + self.key_size) + 3 * self.mlp_size
        output_layer = 0 if self.has_tied_embeddings else self.hidden_size + self.vocabulary_size
        return LORA_RANK * (self.layer_count * layer + output_layer)

    def estimate_layer_activation_bytes(self, token_count: int, element_bytes: int) -> int:
        """Return what one layer saves for its backward pass. Normalization layers save float32."""
        projections = 4 * (self.hidden_size + self.query_size + self.mlp_size)
        return token_count * (element_bytes * projections + 4 * 2 * (self.hidden_size + self.query_size))

    def estimate_memory_bytes(self, token_count: int, is_on_gpu: bool) -> int:
        """Return the peak for a sequence of `token_count` tokens, with every layer checkpointed."""
        element_bytes = 2 if is_on_gpu else 4
        return (
            RUNTIME_BYTES
            + element_bytes * self.parameter_count
            + 4 * 4 * self.adapter_parameter_count  # weights, gradients and two Adam moments
            + element_bytes * token_count * self.hidden_size * (self.layer_count + 3)
            + int(1.5 * self.estimate_layer_activation_bytes(token_count, element_bytes))
            + 4 * 4 * (GPU_CHUNK_LOGITS if is_on_gpu else CPU_CHUNK_LOGITS)
        )

    def estimate_disk_bytes(self) -> int:
        """Return the peak: two checkpoints, each with two Adam moments, and the exported adapter."""
        return 4 * self.adapter_parameter_count * (2 * 3 + 1)
