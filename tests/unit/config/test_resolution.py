import pytest

from ttme.config import resolution
from ttme.config.study_file import locate_study, read_study
from ttme.exceptions import UsageError
from ttme.runs.prompts import load_templates
from ttme.utils.files import read_toml

STUDY = 'framework = "tttdiscover"\ntasks = ["demo"]\narms = ["ttme", "none"]\nseeds = [0, 1]\n'


def resolve_assignments(*assignments, framework="tttdiscover"):
    return resolution.resolve_settings([("", {"framework": framework}), resolution.parse_assignments(assignments)])


def write_with_bom_and_crlf(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(("\n\n" + text + "\n\n").replace("\n", "\r\n").encode("utf-8-sig"))
    return path


def test_paper_tasks_default_to_paper_settings():
    first, second = resolve_assignments("task=erdos"), resolve_assignments("task=ac3", framework="thetaevolve")
    assert (first.steps, first.parents, first.candidates, first.budget, first.context) == (50, 8, 64, 1000, 32768)
    assert (second.steps, second.parents, second.candidates, second.budget) == (65, 32, 16, 60)
    assert (second.seed, second.reply_tokens, first.temperature, first.constrain) == (3407, 16384, 1.0, False)


def test_model_defaults_ignore_parent_directory_names():
    assert resolve_assignments("model=/data/smollm2-vs-qwen/Qwen3-8B").context == 32768
    assert resolve_assignments("model=/hub/models--HuggingFaceTB--SmolLM2-360M-Instruct/snapshots/a10c").constrain


def test_memory_thinking_default_is_derived_from_thinking():
    capped = resolve_assignments("task=erdos", "thinking=20000")
    assert (capped.thinking, capped.memory.thinking) == (20000, 4096)
    assert resolve_assignments("task=erdos", "thinking=false").memory.thinking == "off"
    assert resolve_assignments("task=erdos", "thinking=off", "memory.thinking=on").memory.thinking == "on"


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("stpes=3", "Did you mean steps?"),
        ("interval=3", "Did you mean memory.interval?"),
        ("steps=0", "--set: steps: Input should be greater than or equal to 1"),
        ("steps=true", "steps cannot be true or false"),
        ("budget=nan", "budget: Input should be a finite number"),
        ("arm=tme", "arm: it should be one of none"),
        ("steps", "KEY=VALUE"),
        ("task=ac3", "tttdiscover has no task ac3"),
        ("candidates=1", "candidates=1 with memory.direct_share=0.5 leaves fewer guided candidates"),
        ("endpoint=http://me:secret@localhost", "TTME_API_KEY"),
    ],
)
def test_invalid_setting_error_names_setting(assignment, message):
    with pytest.raises(UsageError, match=message) as error_info:
        resolve_assignments(assignment)
    assert "secret" not in str(error_info.value)


def test_files_with_bom_and_crlf_are_normalized(tmp_path):
    directory = tmp_path / "mes réglages"
    write_with_bom_and_crlf(directory / "adapt.jinja", "Use {{ entry }}\non {{ program }}")
    config = write_with_bom_and_crlf(directory / "a b.toml", 'steps = 7\nprompts = "."\n[memory]\ninterval = 3')
    settings = resolution.resolve_settings(
        [("", {"framework": "tttdiscover"}), resolution.build_file_layer(config, read_toml(config))]
    )
    assert (settings.steps, settings.memory.interval) == (7, 3)
    templates, default_templates = load_templates(settings.prompts), load_templates(None)
    assert templates.render_prompt("adapt", {"entry": "{{ x }}", "program": "b"}) == "Use {{ x }}\non b"
    assert [name for name in default_templates.hashes if default_templates.hashes[name] != templates.hashes[name]] == [
        "adapt"
    ]
    assert len(read_study(write_with_bom_and_crlf(directory / "étude.toml", STUDY), []).runs) == 4


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("adapt.jinja", "a\n{% if %}", r"adapt\.jinja, line 2"),
        ("adapt.jinja", "{{ programme }}", "'programme' is undefined. Its inputs are program"),
        ("adapt.jinja", "Improve {program}", "shows none of its inputs"),
        ("distil.jinja", "x", r"Did you mean distill\.jinja"),
        ("select.txt", "x", r"Did you mean select\.jinja"),
        ("adapt.jinja", "x" * 2**21, "limit of 1 MiB"),
    ],
    ids=range(6),
)
def test_invalid_template_error_names_file_and_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        load_templates(str(tmp_path))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (STUDY.replace("seeds", "seed"), "Did you mean seeds?"),
        (STUDY.replace("0, 1", "1, 1"), "two runs would be called demo-ttme-1"),
        (STUDY + "[settings]\nseed = 3", "seed is set by the study's own lists"),
        (STUDY + "[settings]\nstep = 3", r"study\.toml: there is no setting step"),
        (STUDY + "tasks = 3", "line 5"),
        ("# to do", "sets nothing"),
    ],
    ids=range(6),
)
def test_invalid_study_error_names_cause(tmp_path, text, message):
    (tmp_path / "study.toml").write_text(text + "\n")
    with pytest.raises(UsageError, match=message):
        read_study(tmp_path / "study.toml", [])


def test_bundled_studies_cover_paper_tables():
    run_counts = {
        name: len(read_study(locate_study(name), []).runs) for name in ("small", *(f"table{n}" for n in "12345"))
    }
    assert run_counts == {"small": 12, "table1": 18, "table2": 9, "table3": 6, "table4": 8, "table5": 12}
