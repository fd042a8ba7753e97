"""The `ttme bootstrap` command."""

from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from ttme.cli import options
from ttme.cli.output import print_text
from ttme.core.framework_defaults import load_framework_defaults
from ttme.exceptions import TtmeError, UsageError
from ttme.utils.log import logger

if TYPE_CHECKING:
    from ttme.upstream.checkout import Checkout


def handle_bootstrap(
    framework: options.Framework = None,
    source: Annotated[
        list[str] | None, Option(metavar="NAME=URL_OR_PATH", help="A mirror, a local clone, or TTT-Discover's wheel.")
    ] = None,
    commit: Annotated[list[str] | None, Option(metavar="NAME=SHA", help="A commit other than the pin.")] = None,
    skip_environment: Annotated[
        bool, Option("--skip-environment", help="Build the programs' environment on first use instead.")
    ] = False,
) -> None:
    """Check out and patch the upstream frameworks, and build the environment of the paper's programs."""
    from ttme.upstream.checkout import bootstrap_checkout
    from ttme.upstream.lock import get_upstream, read_lock

    allowed = [get_upstream(framework).name] if framework else list(read_lock())
    sources = _parse_named_values("--source", source, allowed)
    commits = _parse_named_values("--commit", commit, allowed)
    exit_code = 0
    for name in [name for name in allowed if name in sources | commits] or allowed:
        logger.info(f"{name}: setting up")
        try:
            _print_checkout(checkout := bootstrap_checkout(name, sources.get(name), commits.get(name)))
        except TtmeError as error:
            logger.error(f"{error}")
            exit_code = max(exit_code, error.exit_code)
            is_wheel = sources.get(name, "").endswith(".whl")
            if get_upstream(name).release and not (isinstance(error, UsageError) or is_wheel):
                _fall_back_to_release(name)
        else:
            has_environment = load_framework_defaults()[name].has_paper_environment and checkout.kind != "release"
            if has_environment and not skip_environment:
                exit_code = max(exit_code, _build_environment())
    raise Exit(exit_code)


def _build_environment() -> int:
    """Build the environment of the paper's programs, and return an exit code."""
    from ttme.execution.paper_environment import ensure_environment

    try:
        print_text(f"  Programs for its tasks run in {ensure_environment()}")
    except TtmeError as error:
        logger.error(f"{error}")
        return error.exit_code
    return 0


def _parse_named_values(option: str, values: list[str] | None, allowed_names: list[str]) -> dict[str, str]:
    values_by_name: dict[str, str] = {}
    for name, _, value in (text.partition("=") for text in values or []):
        if name not in allowed_names or not value:  # not echoed: it may contain a password
            raise UsageError(f"{option} takes NAME=VALUE, where NAME is {' or '.join(allowed_names)}.")
        if values_by_name.setdefault(name, value) != value:
            raise UsageError(f"{option} names {name} twice.")
    return values_by_name


def _fall_back_to_release(name: str) -> None:
    from ttme.upstream import checkout

    try:
        if checkout.find_checkout(name) is None:
            _print_checkout(checkout.ensure_checkout(name, should_allow_release=True))
    except TtmeError as error:
        logger.error(f"{error}")


def _print_checkout(checkout: "Checkout") -> None:
    from ttme.upstream.audit import audit_checkout

    pin = "the pin" if checkout.is_pin else "NOT the pin"
    print_text(f"{checkout.framework}: {checkout.kind} of {checkout.commit} ({pin}) from {checkout.source}")
    print_text(f"  in {checkout.path}")
    if checkout.kind == "release":
        print_text("  The release covers demo and task files. ac1, ac2 and erdos need the clone.")
    if not audit_checkout(checkout).is_clean:
        print_text(f"  It has been modified, and the edits were preserved. See `ttme audit {checkout.framework}`.")
