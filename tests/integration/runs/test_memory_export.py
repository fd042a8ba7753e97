"""`ttme export --memory` and `--memory-from FILE.toml`."""

from tests.support.runner import run_ttme
from ttme import load


def test_exported_and_edited_memory_initializes_new_run(copy_baseline_run, build_short_run, tmp_path):
    source_directory = copy_baseline_run()
    memory_path = tmp_path / "memory.toml"
    exported = run_ttme("export", source_directory, "--memory").out
    memory_path.write_text(f'{exported}\n[[guidelines]]\ntext = "Check the bounds"\n')
    argv, run_directory = build_short_run("tttdiscover", "demo", "--memory-from", memory_path, steps=1, candidates=2)
    run_ttme(*argv)

    run = load(run_directory)
    assert ["Check the bounds" in call["prompt"] for call in run.calls if call["operation"] == "generate"] == [True] * 4
    expected_entries = [strategy.entry for strategy in load(source_directory).memory.strategies]
    assert [strategy.entry for strategy in run.summary.strategies] == expected_entries
    assert run.summary.candidates.guided_by_strategy == 2
    memory_path.unlink()  # a resumed run reads the memory from its store
    run_ttme(*argv, "--steps", 2)
