"""Importing a task file and calling its score() in the sandbox."""

import json
import subprocess
import sys

import pytest

from tests.support.user_tasks import CONFIG, load_task, score_construction, write_task_directory
from ttme.exceptions import UsageError
from ttme.tasks.catalog import Task
from ttme.tasks.task_file import TaskFile

TASK_SOURCE = """\
DESCRIPTION = "Make the sum large, café."
MAXIMIZE = True
SEED_PROGRAM = "def solve(previous):\\n    return [1.0]\\n"

def score(construction):
    return sum(construction)
"""


@pytest.fixture
def load_edited_task(tmp_path):
    def write_and_load(old="", new="", encoding="utf-8"):
        path = tmp_path / "my tâche.py"
        path.write_bytes(TASK_SOURCE.replace(old, new).encode(encoding))
        return load_task(str(path))

    return write_and_load


def make_task(score_body):
    """Return a task whose score() has `score_body`, without the sandbox job that loading a file needs."""
    source = TASK_SOURCE.replace("return sum(construction)", score_body)
    return Task("task", True, TaskFile(source, description="", seed_program="", files={}))


def test_file_with_bom_and_crlf_loads(load_edited_task):
    task = load_edited_task("\n", "\r\n", "utf-8-sig")
    assert (task.name, task.maximize, score_construction(task, [1, 2])) == ("my tâche", True, 3.0)
    assert task.user_task.source == TASK_SOURCE
    assert task.user_task.description.endswith("café.")
    assert task.user_task.seed_program.startswith("def solve")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("= True", "= = True", "line 2: SyntaxError"),
        ("= True", "= 1 / 0", "line 2: ZeroDivisionError: division by zero"),
        ("= True", "= __import__('json').loads('')", "line 2: JSONDecodeError"),
        ("= True", "= True; import sys; sys.exit(0)", r"line 2: .*sys.exit\(0\)"),
        ("= True", "= 'False'", "line 2: MAXIMIZE must be True or False"),
        ("MAXIMIZE", "MAXIMISE", "line 2: MAXIMIZE is not defined.*MAXIMISE"),
        ("DESCRIPTION", "_", "DESCRIPTION is not defined"),
        ('"Make the sum large, café."', '" "', "line 1: DESCRIPTION must be a non-empty string"),
        ("score(construction)", "score()", "line 5: score must be a function of one argument"),
        ("return [1.0]", "return [1.0", "line 3: SEED_PROGRAM does not parse.*line 2"),
        ("def solve", "def run", "line 3: SEED_PROGRAM does not define solve"),
        ("def solve", "async def solve", "does not define solve"),
        ("solve(previous)", "solve()", "line 3: .*with one argument"),
        ("= True", "= True\0", "null bytes"),
    ],
)
def test_load_error_names_file_line_and_cause(load_edited_task, old, new, message):
    with pytest.raises(UsageError, match=f"my tâche.py.*{message}"):
        load_edited_task(old, new)


def test_task_output_is_not_written_to_standard_streams(load_edited_task, capsys):
    body = "print('scoring'); return 1\nimport sys; sys.stdout.write('loading')"
    score_construction(load_edited_task("return sum(construction)", body), [1])
    assert capsys.readouterr() == ("", "")


def test_file_loads_as_imported_module(load_edited_task):
    lines = "import dataclasses\n@dataclasses.dataclass\nclass Point:\n    x: 'int'\n"
    task = load_edited_task("MAXIMIZE = True", lines + "MAXIMIZE = __name__ == '__main__'")
    assert task.maximize is False


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("raise ValueError('circles overlap')", "^circles overlap$"),
        ("return construction[5]", r"IndexError: list index out of range \(line 6\)"),
        ("assert False", "raised AssertionError"),
        ("raise SystemExit(3)", "raised SystemExit: 3"),
        ("return float('nan')", "returned nan"),
        ("return 10**400", "not a finite number"),
        ("return None", "returned None"),
        ("return '1.5'", "returned '1.5'"),
        ("return True", "returned True"),
        ("return 1j", "returned '1j'"),
        ("import numpy; return numpy.complex128(1 + 1j)", "not a finite number"),
        ("import numpy; return numpy.ones(2)", "not a finite number"),
    ],
)
def test_score_failure_makes_construction_invalid(body, reason):
    with pytest.raises(ValueError, match=reason):
        score_construction(make_task(body), [1.0])


def test_score_receives_copy_and_result_is_python_float():
    task = make_task("import numpy; return numpy.float32(construction[0].pop())")
    construction = [[1, 2]]
    result = score_construction(task, construction)
    assert (type(result), result, construction) == (float, 2.0, [[1, 2]])


def test_task_output_does_not_corrupt_verify_json(tmp_path):
    (tmp_path / "total.py").write_text(
        "import sys\nprint('loading')\nDESCRIPTION = 'Sum.'\nMAXIMIZE = True\n"
        "SEED_PROGRAM = 'def solve(previous): return [1]'\n"
        "def score(values):\n    sys.stdout.write('scoring')\n    return sum(values)\n"
    )
    (tmp_path / "best.json").write_text('{"a": [1], "b": [2, 3]}')
    argv = [sys.executable, "-m", "ttme", "verify", "total.py", "best.json", "--entry", "b", "--json"]
    result = json.loads(subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, check=True).stdout)
    assert result == {
        "task": "total",
        "valid": True,
        "score": 5,
        "reason": None,
        "maximize": True,
        "n": 2,
        "noisy": False,
    }


def test_task_and_selected_files_contain_no_credentials(tmp_path):
    key = "k3y-0f-the-user-77"
    directory = write_task_directory(tmp_path / "task", config_yaml=f"{CONFIG}hf_token: {key}\neos_token: </s>\n")
    (directory / "prod.env").write_text(f"DATABASE={key}")
    (directory / "config.yaml.bak").write_text(f"other: {key}")
    (directory / "credentials.json").write_text(f'{{"id": "{key}"}}')
    (directory / "run.sh").write_text(f"export OPENAI_API_KEY={key}")
    (tmp_path / "outside").write_text(key)
    (directory / "link").symlink_to(tmp_path / "outside")
    (directory / "task.py").write_text(
        f"DESCRIPTION = 'x'\nMAXIMIZE = True\nSEED_PROGRAM = 'def solve(previous): return 1'\nscore = abs\n"
        f"FILES = ['*.json', 'run.sh', 'config.yaml']\nHF_TOKEN = '{key}'"
    )
    task = load_task(directory / "task.py").user_task
    assert task.files.keys() == {"run.sh", "config.yaml"} and key not in str(task)
