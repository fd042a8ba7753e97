"""The method's settings, with the paper's values."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _validate_thinking(value: Any) -> Any:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, str) and value.isdecimal():
        value = int(value)
    if value not in ("on", "off", None) and not (isinstance(value, int) and value > 0):
        raise ValueError("it should be on, off, or a number of tokens above 0")
    return value


ThinkingSetting = Annotated[Literal["on", "off"] | int | None, BeforeValidator(_validate_thinking)]


class SettingsSection(BaseModel):
    """A group of settings that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class MemorySettings(SettingsSection):
    """The `memory.` settings."""

    interval: int = Field(default=2, ge=1)
    """K: steps between memory updates."""
    directions: int = Field(default=1, ge=1, le=64)
    """N: directions per parent."""
    direct_share: float = Field(default=0.5, ge=0, le=1)
    """Alpha: the share of a parent's candidates that get no direction."""
    selection: Literal["in_turn", "parallel"] = "in_turn"
    """Whether each parent's selection depends on those of earlier parents (Eq. 5), or all select in parallel."""
    guidelines_kept: int = Field(default=24, ge=1, le=1000)
    """Capacity of Guideline Memory."""
    guidelines_proposed: int = Field(default=3, ge=1, le=100)
    """Maximum number of guidelines that one update may propose."""
    match_threshold: float = Field(default=0.5, gt=0, le=1)
    """Jaccard similarity at which a proposal reaffirms a stored guideline."""
    expiry_steps: int = Field(default=20, ge=0)
    """A guideline expires when it was last affirmed more steps ago than this."""
    guideline_chars: int = Field(default=240, ge=1)
    """Maximum characters of a guideline in a prompt."""
    direction_chars: int = Field(default=700, ge=1)
    """Maximum characters of a direction."""
    summary_chars: int = Field(default=400, ge=1)
    """Maximum characters of a strategy's summary."""
    cases_per_step: int = Field(default=12, ge=1, le=10_000)
    """Maximum number of improving candidates per step that Extract reads."""
    reply_tokens: int = Field(default=8192, ge=16)
    """Tokens that one memory call may generate, thinking included."""
    thinking: ThinkingSetting = None
    """As `thinking`, for memory calls. It follows `thinking` unless it is set."""
