import re
import runpy
from pathlib import Path

import pytest

from tests.support.runner import run_ttme
from tests.support.user_tasks import load_task, score_construction
from ttme import load
from ttme.core.memory_file import read_memory

ROOT = Path(__file__).parents[2]
ICOSAHEDRON = [[0, a, b, 0, a][n : n + 3] for a in (1, -1) for b in (1.618033989, -1.618033989) for n in range(3)]


def test_settings_page_matches_the_code():
    page = runpy.run_path(str(ROOT / "scripts" / "settings_page.py"))["render_page"]()
    assert (ROOT / "docs" / "settings.md").read_text() == page


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.parametrize(
    ("name", "construction", "expected"),
    [
        ("circle_packing", [[(n % 6 + 0.5) / 6, (n // 6 + 0.5) / 5, 0.07] for n in range(26)], 26 * 0.07),
        ("spread_points", ICOSAHEDRON, 49.165253058),
    ],
)
def test_example_tasks_give_the_expected_scores(name, construction, expected):
    task = load_task(str(ROOT / "examples" / f"{name}.py"))
    assert score_construction(task, construction) == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"overlap|same place"):
        score_construction(task, [construction[0]] * len(construction))


def read_code_block(page, language, start=""):
    return re.search(rf"```{language}\n({re.escape(start)}.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def test_documented_method_runs(build_short_run, server, tmp_path):
    (tmp_path / "last_error.py").write_text(read_code_block("own-method.md", "python"))
    (tmp_path / "idea.toml").write_text(read_code_block("own-method.md", "toml"))
    assert "demo-last_error-3" in run_ttme("study", tmp_path / "idea.toml", "--dry-run", "--json").out
    server.generate_answer = lambda *_: "```python\ndef solve(previous):\n    return {}[3]\n```"
    argv, directory = build_short_run(arm=str(tmp_path / "last_error.py"), steps=2, parents=1, candidates=2)
    run_ttme(*argv)
    assert ["Avoid this error: KeyError: 3" in call["prompt"] for call in load(directory).calls] == [
        False,
        False,
        True,
        True,
    ]


def test_documented_memory_file_loads(tmp_path):
    (tmp_path / "memory.toml").write_text(read_code_block("method.md", "toml"))
    assert read_memory(tmp_path / "memory.toml").strategies[0].label == "Restarts"
