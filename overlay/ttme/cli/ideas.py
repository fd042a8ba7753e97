"""The `ttme ideas` command."""

from typing import Annotated

from typer import Option

from ttme.cli import options
from ttme.cli.output import print_json

_INHERITED_SETTINGS = ("api", "chat.", "context", "memory.thinking", "memory.reply_tokens")


def handle_ideas(
    run: options.Run,
    model: Annotated[str | None, Option(metavar="ID", help="The labelling model. Default: the run's.")] = None,
    endpoint: options.Endpoint = None,
    api: options.Api = None,
    assignment: options.Assignments = None,
) -> None:
    """Have a model name each program's ideas, for the idea-combination figures."""
    from ttme.analysis.ideas.combination import load_combination_rates
    from ttme.cli.interrupts import exit_process, handle_interrupts
    from ttme.config.resolution import parse_assignments, resolve_settings
    from ttme.runner.idea_labels import label_run
    from ttme.store import Store
    from ttme.utils.text import flatten_dict

    with handle_interrupts(lambda: False):
        store = Store.from_directory(run)
        stored = flatten_dict(store.metadata.settings)
        inherited = {"framework": stored["framework"], "model": stored["model"]}
        if model is None and api is None:  # query the run's model with the run's request settings
            inherited |= {key: value for key, value in stored.items() if key.startswith(_INHERITED_SETTINGS)}
        cli_layer = options.build_cli_layer(model=model, api=api, endpoint=endpoint)
        label_run(store, resolve_settings([("the run", inherited), parse_assignments(assignment or []), cli_layer]))
        print_json(load_combination_rates(store))
    exit_process(0)
