"""Generates the scripted model's replies. Each is a deterministic function of the prompt and the request's seed."""

import json
import re

_OPERATION_MARKERS = {
    "for programmers is too long": "shorten",
    "<guidelines>": "distill",
    "<techniques>": "techniques",
    "# Second program": "extract",
    '{"assignments"': "group",
    "You keep the reference entry": "consolidate",
    '{"method_ids"': "select",
    "# A strategy that helped elsewhere": "adapt",
    "needs a fresh idea": "propose",
    "Rewrite your advice": "reflect",
    '{"duplicates"': "merge",
    "# A failure that": "diagnose",
}
_SAVE_IMPORT = "from openevolve.modular_utils.file_io_controller import save_search_results as save"


def detect_operation(prompt):
    return next((name for marker, name in _OPERATION_MARKERS.items() if marker in prompt), "generate")


def generate_words(rng, count=6):
    return " ".join(f"w{rng.randrange(1000)}" for _ in range(count))


def generate_answer(prompt, rng):
    match detect_operation(prompt):
        case "generate":
            return generate_candidate(prompt, rng)
        case "techniques":
            return f"<techniques>\nLabel: {generate_words(rng, 2)} | Order: {generate_words(rng)}\n</techniques>"
        case "distill" | "shorten":
            guideline = " -> ".join(generate_words(rng) for _ in range(3))
            return f"<guidelines>\nGuideline 1: {guideline}\n</guidelines>"
        case "group":
            notes = re.findall(r"^# Note (\d+)", prompt, re.MULTILINE)
            return json.dumps({"assignments": [{"note": int(n), "label": f"idea {rng.randrange(3)}"} for n in notes]})
        case "consolidate":
            return f"Mechanism: {generate_words(rng)}\nWays applied: {generate_words(rng)}\nSuits: any\nAdaptable: all"
        case "select":
            return json.dumps({"method_ids": [rng.choice(re.findall(r"^- (s\d+):", prompt, re.MULTILINE))]})
        case "merge":
            return json.dumps({"duplicates": [re.findall(r"^- (s\d+):", prompt, re.MULTILINE)[1:3]]})
        case operation:
            return f"{operation} {generate_words(rng)}"


def format_code_block(code):
    return f"```python\n{code}\n```"


def format_diff(search, replace):
    return f"<<<<<<< SEARCH\n{search}\n=======\n{replace}\n>>>>>>> REPLACE"


def make_save_diff(data, preamble=""):
    """Return a diff that makes any ThetaEvolve program run `preamble`, save `data` and exit."""
    start = "# EVOLVE-BLOCK-START"
    lines = [start, "import numpy as np", _SAVE_IMPORT, preamble, f"save(None, {{'data': {data}}})", "raise SystemExit"]
    return format_diff(start, "\n".join(lines))


def generate_candidate(prompt, rng):
    sample = rng.random()
    generator = f"np.random.default_rng({rng.randrange(10**6)})"
    if sample < 0.1:
        return "I have no idea."
    statement = "{}[3]" if sample < 0.25 else "print('working')"
    if "solve(previous)" in prompt:
        heights = f"np.linspace(1, 0, 50) * {rng.random():.4f} + {generator}.uniform(.9, 1, 50)"
        body = f"def solve(previous):\n    {statement}\n    return {heights}"
        return format_diff("def solve(previous):", body) if "SEARCH/REPLACE" in prompt else format_code_block(body)
    if "SEARCH/REPLACE" in prompt:
        is_hadamard = "adamard" in prompt
        return make_save_diff(
            f"{generator}.choice([-1, 1], (29, 29)).tolist()" if is_hadamard else f"{generator}.random(60).tolist()",
            statement,
        )
    if "Erdős" in prompt:
        return format_code_block(
            f"def run(seed=42, budget_s=1000):\n    {statement}\n    x = np.linspace(-1, 1, 40)\n"
            f"    h = 0.8 - 0.6 * abs(x) + {generator}.uniform(-0.05, 0.05, 40)\n    h *= 20 / h.sum()\n"
            "    return h, max(np.correlate(h, 1 - h, 'full')) / 20, 40"
        )
    entry_point = "propose_candidate" if "propose_candidate" in prompt else "construct_function"
    return format_code_block(
        f"def {entry_point}():\n    {statement}\n    h = (np.arange(1200) + {rng.randint(30, 300)}.0) ** -0.5\n"
        f"    return (h + {generator}.random(1200) / 1000).tolist()"
    )
