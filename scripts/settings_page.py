"""Prints docs/settings.md from the settings models. A test checks that the committed page matches."""

import json

from ttme.config.resolution import get_setting_fields, resolve_settings
from ttme.config.settings import RuntimeSettings
from ttme.utils.text import flatten_dict

INTRODUCTION = """\
# Settings

<!-- Generated: python scripts/settings_page.py > docs/settings.md -->

In order of precedence, a setting comes from its option (`--steps 4`), `--set KEY=VALUE`, the TOML file passed to
`--config`, or the defaults below. A dotted key is a table in TOML, and paths in a file are relative to that file's
directory. Files are UTF-8 and at most 1 MiB. A step has at most 16,384 candidates.

```toml
task = "erdos"
steps = 10

[memory]
interval = 4
```

The columns give the defaults for `erdos` on TTT-Discover, `ac3` on ThetaEvolve, and `demo` or a user-defined task.
A task directory's budget is its `evaluator.timeout`.
Sizes and the budget depend on the task. Sampling settings depend on the model: a SmolLM2 model uses the last column's,
and any other model uses the paper's. With a smaller `context`, `memory.reply_tokens` defaults to a quarter of it.
`ttme run --dry-run --json` prints a command's resolved settings."""

ENVIRONMENT_SECTION = """\
## Environment

| Variable | Use |
|---|---|
| `TTME_HOME` | The directory of the upstream checkouts. Default: `~/.cache/ttme` |
| `TTME_API_KEY` | The endpoint's key. The token path also reads `VLLM_API_KEY` |
| `TINKER_API_KEY` | The key of Tinker's paid service, which becomes [the default back end](training.md#back-ends) |
| `TTME_TRAINING_API_KEY` | The key of the server in `training.url` |
| `WANDB_API_KEY` | The W&B key, used with `wandb_project` |
| `HF_HUB_OFFLINE=1` | Use only models that are already downloaded |
| `TMPDIR` | The location of job directories, and of the locks through which runs share cores |"""

COLUMNS = [("tttdiscover", "erdos"), ("thetaevolve", "ac3"), ("tttdiscover", "demo")]


def format_default(key, value):
    if value in (None, []):
        return ""
    text = json.dumps(value).strip('"')
    return text[:8] if key == "revision" else text


def format_table(title, keys):
    columns = [
        flatten_dict(resolve_settings([("", {"framework": framework, "task": task})]).model_dump(mode="json"))
        for framework, task in COLUMNS
    ]
    lines = [title, "", "| Setting | TTT-Discover | ThetaEvolve | Demo | Meaning |", "|---|---|---|---|---|"]
    for key in keys:
        cells = [format_default(key, defaults.get(key)) for defaults in columns]
        lines.append(f"| `{key}` | {' | '.join(cells)} | {get_setting_fields()[key].description} |")
    return "\n".join(lines)


def render_page():
    result_keys = [key for key in get_setting_fields() if key not in (*RuntimeSettings.model_fields, "framework")]
    sections = [
        INTRODUCTION,
        format_table(
            "## Settings that shape the result\n\n"
            "A resumed run rejects changes to these, except `steps`, `stop.`, `limits.memory_mb` and `training.url`.",
            result_keys,
        ),
        format_table("## Runtime settings\n\nThese may change when a run resumes.", RuntimeSettings.model_fields),
        ENVIRONMENT_SECTION,
    ]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    print(render_page(), end="")
