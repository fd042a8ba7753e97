"""Re-evaluates one candidate of a run with its original parent construction, seed and limits."""

from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

from ttme.config.resolution import SettingsLayer
from ttme.config.settings import Settings
from ttme.core.packed import PackedData
from ttme.evaluation.result import EvaluationResult, are_scores_close
from ttme.exceptions import TtmeError, UsageError
from ttme.runner import launch
from ttme.runs.initial_solution import InitialSolution, load_initial_solution
from ttme.runs.lineage import load_parent_construction, load_result
from ttme.runs.prompts import load_templates
from ttme.runs.spec import RunSpec
from ttme.runs.stored_inputs import load_original_task, load_run_settings
from ttme.search.replay import derive_seed
from ttme.store import Store, open_store
from ttme.tasks.catalog import Task


@dataclass(frozen=True, kw_only=True)
class RerunResult:
    """The output of `ttme rerun --json`."""

    candidate: str
    valid: bool
    score: float | None
    recorded: float | None
    agrees: bool  # the same score, or invalid both times
    error: str | None
    recorded_error: str | None
    seconds: float
    output: str
    is_noisy: bool  # if true, `score` is a single sample with the candidate's seed
    best_score: float | None  # for the best of a noisy run, its mean on fresh seeds
    standard_error: float | None


def rerun_candidate(run_directory: Path, candidate_id: str | None, layers: Sequence[SettingsLayer] = ()) -> RerunResult:
    """Re-evaluate `candidate_id`, or the best candidate if it is None, without modifying the run."""
    launch.disable_telemetry()
    with open_store(run_directory) as store:
        best = store.steps.get_best_after(store.steps.finished_count - 1)
        if not (candidate_id := candidate_id or best.id):
            raise UsageError(f"{run_directory} has no best candidate yet. Name one, such as 0-0.")
        recorded = load_result(store, candidate_id)
        if not recorded or not (candidate_id.startswith("seed") or store.candidates.find_candidate(candidate_id)):
            hint = "An id is a step and a position, such as 0-3."
            raise UsageError(f"{run_directory} has no candidate {candidate_id}. {hint}")
        is_noisy, has_draws = store.metadata.noisy, best.id == candidate_id and bool(best.draws)
        settings = load_run_settings(store, layers)
        result = _evaluate_candidate(store, settings, load_original_task(store, settings), candidate_id, recorded)
    new, old = result.score, recorded.score
    return RerunResult(
        candidate=candidate_id,
        valid=result.score is not None,
        score=result.score,
        recorded=recorded.score,
        agrees=new == old if new is None or old is None else are_scores_close(new, old),
        error=result.error or None,
        recorded_error=recorded.error or None,
        seconds=result.seconds,
        output=result.output,
        is_noisy=is_noisy,
        best_score=best.score if has_draws else None,
        standard_error=best.standard_error if has_draws else None,
    )


def _evaluate_candidate(
    store: Store, settings: Settings, task: Task, candidate_id: str, recorded: EvaluationResult
) -> EvaluationResult:
    code, seed = recorded.code, derive_seed(settings.seed, candidate_id)
    candidate = store.candidates.find_candidate(candidate_id)
    if candidate and not recorded.seconds and recorded.error:
        raise UsageError(f"Candidate {candidate_id} never ran. {recorded.error}.")
    parent_construction = load_parent_construction(store, candidate.step, candidate.parent_slot) if candidate else None
    initial = load_initial_solution(store) or InitialSolution()
    if not (evaluator := settings.create_evaluator(task)):
        if not candidate and (settings.framework_defaults.passes_constructions or initial.construction):
            assert recorded.construction  # this seed is a construction without a program
            return EvaluationResult(code, task.compute_exact_score(recorded.construction.to_value()))
        return _evaluate_with_upstream(store, settings, task, code, seed, parent_construction)
    runner = settings.sandbox_runner
    seed_result = load_result(store, "seed-0")
    if not candidate:
        return runner.run_attempt(lambda attempt: evaluator.evaluate_seed(attempt, code, initial.construction), seed)
    if seed_result:
        evaluator.set_seed_result(seed_result)
    else:  # older stores do not have it
        seed_result = runner.run_attempt(
            lambda attempt: evaluator.evaluate_seed(attempt, evaluator.seed_program, None),
            derive_seed(settings.seed, "seed-0"),
        )
        parent_construction = seed_result.construction if candidate.parent.startswith("seed") else parent_construction
    return runner.run_attempt(lambda attempt: evaluator.evaluate_program(attempt, code, parent_construction), seed)


def _evaluate_with_upstream(
    store: Store, settings: Settings, task: Task, code: str, seed: int, parent_construction: PackedData | None
) -> EvaluationResult:
    if parent_construction is None and settings.framework_defaults.passes_constructions:
        raise TtmeError("The run's store is from an older TTME version, which did not save this parent's construction.")
    checkout, _ = launch.check_checkout(settings)
    with TemporaryDirectory(prefix="ttme-") as scratch, redirect_stdout(StringIO()):  # upstream's output is verbose
        spec = RunSpec(
            settings=settings,
            task=task,
            templates=load_templates(None),
            method_file=None,
            initial_solution=load_initial_solution(store),
            chat_template=None,
            run_directory=Path(scratch),
            checkout=checkout.path,
        )
        spec.upstream_directory.mkdir()
        evaluator = launch.load_adapter(settings.framework).create_evaluator(spec)
        runner = settings.sandbox_runner
        return runner.run_attempt(lambda attempt: evaluator.evaluate_program(attempt, code, parent_construction), seed)
