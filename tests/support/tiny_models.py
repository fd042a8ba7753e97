"""Small transformers models, random batches, and a direct implementation of the RL loss."""

import numpy as np
import torch
from tokenizers import AddedToken, Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.chat_formats import write_tokenizer
from ttme.training.types import Rollout, TrainingSample

VOCABULARY_SIZE = 272
PROGRAM_START = "```python\ndef solve(p):\n    return ["
PROGRAM_END = "]\n```"
DIGIT_TASK = """
DESCRIPTION = "Return a large digit."
MAXIMIZE = True
SEED_PROGRAM = "def solve(previous):\\n    return [0.5]"
score = sum
"""


def build_model(model_type="qwen3", **overrides):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY_SIZE}
    options = {"initializer_range": 0.2, "tie_word_embeddings": False, "max_position_embeddings": 32_768}
    options |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | options | overrides)).eval()


def write_digit_model(directory, **overrides):
    """Write a Llama that answers every prompt with a program that returns one uniformly random digit."""
    write_tokenizer(directory, "qwen3")
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in (PROGRAM_START, PROGRAM_END)])
    tokenizer.save(str(directory / "tokenizer.json"))
    states = [tokenizer.encode(text).ids for text in ("\n", PROGRAM_START, "123456789", PROGRAM_END, "<|im_end|>")]
    model = build_model("llama", initializer_range=0.02, **overrides)
    with torch.no_grad():
        for axis, tokens in enumerate(states[:-1]):
            model.get_input_embeddings().weight[tokens, axis] = 1.0
            model.get_output_embeddings().weight[states[axis + 1], axis] = 20 / model.config.hidden_size**0.5
    model.save_pretrained(directory)
    return directory


def build_samples(prompt_lengths, reply_lengths, vocabulary_size=VOCABULARY_SIZE, seed=0):
    """Return one sample for each pair of a prompt and a reply length, with the prompts interleaved."""
    rng = np.random.default_rng(seed)
    prompts = [tuple(rng.integers(vocabulary_size, size=length).tolist()) for length in prompt_lengths]
    return [
        TrainingSample(
            Rollout(prompt, tuple(rng.integers(vocabulary_size, size=length).tolist()), (True,) * length),
            sampled_logprobs=rng.normal(-np.log(vocabulary_size), 0.1, length).astype(np.float32),
            advantages=rng.normal(size=length).astype(np.float32),
        )
        for length in reply_lengths
        for prompt in prompts
    ]


def compute_direct_logprobs(model, rollout, temperature=1.0):
    """Return the reply's log-probabilities from one unpacked pass through the model's stock `forward`."""
    tokens = torch.tensor([rollout.prompt + rollout.reply], device=model.device)
    logits = model(input_ids=tokens[:, :-1], use_cache=False).logits[0, len(rollout.prompt) - 1 :].float() / temperature
    return logits.log_softmax(-1).gather(-1, tokens[0, len(rollout.prompt) :, None])[:, 0]


def compute_direct_loss(model, sample, temperature=1.0):
    logprobs = compute_direct_logprobs(model, sample.rollout, temperature)
    ratios = torch.exp(logprobs - torch.tensor(sample.sampled_logprobs, device=model.device))
    return -(ratios * torch.tensor(sample.advantages, device=model.device)).sum()
