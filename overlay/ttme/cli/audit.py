"""The `ttme audit` command."""

from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from ttme.cli import options
from ttme.cli.output import print_json, print_text
from ttme.exceptions import TtmeError

if TYPE_CHECKING:
    from ttme.frameworks.substitution import Substitution
    from ttme.upstream.audit import AuditResult


def handle_audit(
    framework: options.Framework = None,
    diff: Annotated[bool, Option("--diff", help="Print only the lines that differ from upstream, in context.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show that each checkout is its commit plus the patches, and nothing else."""
    from ttme.upstream.lock import get_upstream, read_lock

    reports = {}
    pages = []
    for name in [get_upstream(framework).name] if framework else read_lock():
        reports[name], *sections = _audit_framework(name, diff)
        pages.append(sections)
    if not as_json:  # every framework's patches come before anything else
        blocks = ["\n".join(lines) for section in zip(*pages, strict=True) for lines in section if lines]
        print_text("\n\n".join(blocks))
    present = [report for report in reports.values() if report["present"]]
    is_clean = bool(present) and all(report["clean"] for report in present)
    if as_json:
        print_json({"clean": is_clean, "frameworks": reports})
    raise Exit(0 if is_clean else 1)


def _audit_framework(name: str, should_include_diff: bool) -> tuple[dict[str, Any], list[str], list[str]]:
    """Return the JSON report, the text lines on the differences from upstream, and the text lines of the details."""
    from ttme.frameworks.substitution import list_substitutions
    from ttme.upstream.audit import audit_checkout, format_diff
    from ttme.upstream.checkout import find_checkout

    try:
        checkout = find_checkout(name, should_allow_release=True)
    except TtmeError as error:
        report = {"framework": name, "present": True, "clean": False, "problems": [str(error)]}
        return report, [f"{name}: FAILED", f"  {error}"], []
    if checkout is None:
        return {"framework": name, "present": False}, [f"{name}: no checkout. Run `ttme bootstrap {name}`."], []
    result = audit_checkout(checkout)
    changes = list_substitutions(name)
    report = result.to_json() | {
        "present": True,
        "substitutions": {change.name: change.explanation for change in changes},
        "effects": {change.name: change.effect for change in changes},
        "replaced": [name for change in changes for name in change.replaced_names],
    }
    if should_include_diff:
        report["diff"] = text = format_diff(result)
        return report, [*_format_status(result), text], []
    return report, [*_format_status(result), *_format_patches(result)], list(_format_details(result, changes))


def _format_status(result: "AuditResult") -> Iterator[str]:
    checkout = result.checkout
    yield f"{checkout.framework}: {'clean' if result.is_clean else 'FAILED'}"
    yield f"  commit {checkout.commit} ({'the pin' if checkout.is_pin else 'NOT the pin'})"
    if result.problems:
        yield "  Problems:"
        yield from (f"    {problem}" for problem in result.problems)
        yield f"  For a clean checkout, move {checkout.path} away and run `ttme bootstrap`."


def _format_patches(result: "AuditResult") -> Iterator[str]:
    yield f"  Patches, which add {sum(patch.added_line_count for patch in result.patches)} lines:"
    for patch in result.patches:
        yield f"    {patch.name} (+{patch.added_line_count}): {patch.purpose}"
        for insertion in patch.insertions:
            yield f"      {insertion.path}, after line {insertion.after_line}"
            yield from (f"        +{line.rstrip()}" for line in insertion.lines)


def _format_details(result: "AuditResult", substitutions: list["Substitution"]) -> Iterator[str]:
    from ttme.frameworks.substitution import EFFECT_HEADINGS

    checkout = result.checkout
    yield f"{checkout.framework}, in detail"
    yield f"  {checkout.kind} from {checkout.source}, in {checkout.path}"
    for path, is_intact in result.patched_files.items():
        yield f"  {path} {'is' if is_intact else 'is NOT'} the commit's file plus the patches."
    if result.identical_file_count:
        yield f"  {result.identical_file_count} other tracked files are byte-identical to the commit."
    for role, paths in result.controlled_files.items():
        yield f"    {role}:"
        yield from (f"      {'identical' if is_same else 'CHANGED':9}  {path}" for path, is_same in paths.items())
    if result.excluded_paths:
        yield f"  Not checked out: {', '.join(result.excluded_paths)}"
    if result.untracked_files:
        yield f"  Untracked, and not importable: {', '.join(result.untracked_files)}"
    for effect, group in groupby(substitutions, lambda change: change.effect):
        yield f"  Substituted at run time. {EFFECT_HEADINGS[effect]}:"
        for change in group:
            replaced = f", replacing {', '.join(change.replaced_names)}" if change.replaced_names else ""
            yield f"    {change.name}: {change.explanation}\n      in {change.location}{replaced}"
