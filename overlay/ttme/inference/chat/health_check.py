"""The start-up request that detects a wrong key, model name or field, and collects each server's properties."""

from dataclasses import dataclass

from ttme.exceptions import TtmeError
from ttme.inference.chat import client
from ttme.inference.chat.client import ChatClient, ThinkingNotDisabledError
from ttme.inference.chat.errors import ContextExceededError
from ttme.inference.chat.replica import ChatReplica, StreamedReply
from ttme.inference.thinking import ANY_TAG_PATTERN, detect_reply_tags
from ttme.inference.types import RequestFailedError

MAX_CONTROL_TOKENS = 8  # reply tokens that a server may count without sending them
MAX_LISTED_MODELS = 10

_CONTEXT_WINDOW_KEYS = ("max_model_len", "context_length", "context_window", "n_ctx")


@dataclass(frozen=True)
class ServerInfo:
    """The properties that a chat server reports."""

    model: str | None
    fingerprint: str | None
    context_window: int | None
    has_token_counts: bool


async def check_server_health(llm_client: ChatClient, should_disable_thinking: bool) -> list[ServerInfo]:
    """Return each server's properties, and lower `llm_client.context_window` to the smallest one reported."""

    async def check_replica(replica: ChatReplica) -> ServerInfo:
        try:
            reply = await llm_client.check_health(replica, "off" if should_disable_thinking else None)
        except ContextExceededError:
            raise TtmeError(f"{replica.url} reports that a one-line test prompt exceeds its context.") from None
        except (TtmeError, RequestFailedError) as error:
            message = str(error) if isinstance(error, TtmeError) else f"{replica.url} fails a test request: {error}."
            names = [str(card.get("id")) for card in await replica.fetch_list("/models", "data")]
            if names and llm_client.model not in names:
                message += f" It serves {', '.join(names[:MAX_LISTED_MODELS])}."
            raise TtmeError(message) from None
        if should_disable_thinking and _has_thinking(reply):
            raise ThinkingNotDisabledError(llm_client.model)
        window = await _fetch_context_window(replica, llm_client.model, reply)
        return ServerInfo(reply.model, reply.fingerprint, window, bool(reply.usage.prompt_tokens))

    servers = await llm_client.endpoint.send_to_each_replica(check_replica)
    windows = [server.context_window for server in servers if server.context_window]
    llm_client.context_window = min([llm_client.context_window, *windows])
    llm_client.server_context_window = max(windows, default=None)
    return servers


def list_uncontrolled_factors(llm_client: ChatClient, servers: list[ServerInfo]) -> list[str]:
    """Return the factors that `servers` determine, which the token API would hold constant."""
    factors = [
        "the weights, their precision and the chat template",
        "top-p, top-k, min-p and penalties",
        "the seed, which is not sent" if "seed" in llm_client.omitted_fields else "whether the seed is heeded",
    ]
    if "temperature" in llm_client.omitted_fields:
        factors.append("the temperature, which is not sent")
    if not all(server.has_token_counts for server in servers):
        factors.append("token counts: it gives none, so these are estimates")
    return factors


def _has_thinking(reply: StreamedReply) -> bool:
    text = client.to_llm_call(client.HEALTH_CHECK_MESSAGES, reply).reply
    thinking = ANY_TAG_PATTERN.sub("", text.removesuffix(detect_reply_tags(text).extract_answer(text) or ""))
    hidden_tokens = (reply.usage.reply_tokens or 0) - client.count_visible_tokens(reply)
    return bool(reply.usage.reasoning_tokens or hidden_tokens > MAX_CONTROL_TOKENS or thinking.strip())


async def _fetch_context_window(replica: ChatReplica, model: str, reply: StreamedReply) -> int | None:
    if reply.fingerprint == "fp_ollama":  # Ollama reports the window only at /api/ps, once the model is loaded
        loaded = await replica.fetch_list(f"{replica.base_url.removesuffix('/v1')}/api/ps", "models")
        cards = [card for card in loaded if card.get("name") in (model, f"{model}:latest")]
    else:
        listed = await replica.fetch_list("/models", "data")
        cards = listed if len(listed) == 1 else [card for card in listed if card.get("id") == model]
    windows = [(card | (card.get("meta") or {})).get(key) for card in cards for key in _CONTEXT_WINDOW_KEYS]
    return next((window for window in windows if isinstance(window, int) and window > 0), None)
