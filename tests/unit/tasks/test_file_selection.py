"""A job includes only the files that the evaluation references, and no credentials."""

import pytest

from tests.support.user_tasks import CONFIG, EVALUATOR, write_task_directory
from ttme.exceptions import UsageError
from ttme.tasks.task_directory import load_task_directory

KEY = "k3y-0f-the-user-77"
REQUIRED_FILES = {"initial_program.py", "evaluator.py", "config.yaml", "helper.py", "target.txt"}


def write_files(directory, texts):
    for name, text in texts.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


@pytest.fixture
def task_directory(tmp_path):
    directory = write_task_directory(tmp_path / "task", config_yaml=f"{CONFIG}hf_token: {KEY}\neos_token: </s>\n")
    private_files = {
        "prod.env": f"DATABASE={KEY}",
        "config.yaml.bak": f"other: {KEY}",
        "credentials.json": f'{{"id": "{KEY}"}}',
        "run.sh": f"export OPENAI_API_KEY={KEY}",
    }
    write_files(directory, private_files)
    (tmp_path / "outside").write_text(KEY)
    (directory / "link").symlink_to(tmp_path / "outside")
    return directory


def test_unreferenced_files_are_excluded_and_listed(task_directory):
    write_files(task_directory, {"notes.md": KEY, "old/run.py": KEY})
    task = load_task_directory(task_directory)
    assert task.files.keys() == REQUIRED_FILES and KEY not in str(task)
    assert b"eos_token" in task.files["config.yaml"]
    assert "config.yaml.bak, credentials.json, link, notes.md, old, prod.env, run.sh" in task.notices[-1]


@pytest.mark.parametrize(
    "code",
    [
        "import os; os.listdir('.')",
        "open('run.sh'); from glob import glob; glob('*.json')",
        f"API_KEY = '{KEY}'; api_key = API_KEY_OF_CLIENT",
    ],
)
def test_key_is_excluded_when_evaluator_lists_opens_or_contains_it(task_directory, code):
    (task_directory / "evaluator.py").write_text(f"{EVALUATOR}\n{code}")
    task = load_task_directory(task_directory)
    assert KEY not in str(task) and code.replace(KEY, "REDACTED").encode() in task.files["evaluator.py"]


@pytest.mark.parametrize(
    ("code", "files"),
    [
        ("open(f'case_{n}.tsp')", {"case_1.tsp": ""}),
        ("open('case%d.tsp' % n)", {"case1.tsp": ""}),
        ("open('case_{}'.format(n))", {"case_1": ""}),
        ("open(name + '.tsp')", {"berlin.tsp": ""}),
        ("load('berlin')", {"berlin.tsp": ""}),
        ("import_module('plugins.first')", {"plugins/first.py": ""}),
        ("os.listdir(HERE / 'data')", {"data/a": "", "data/b/c": ""}),
        ("os.listdir(HERE)", {"anything": ""}),
        ("open('index.json')", {"index.json": '["first.npy"]', "first.npy": ""}),
        ("", {"config.yaml": "dataset: {path: sets/a.csv}", "sets/a.csv": ""}),
        ("", {"config.yaml": "prompt: {system_message: You may import geometry.}", "geometry.py": ""}),
        ("open('cipher.key')", {"cipher.key": "abc"}),
    ],
)
def test_referenced_file_is_included(tmp_path, code, files):
    directory = write_task_directory(tmp_path / "task", evaluator_py=f"{EVALUATOR}\n{code}")
    write_files(directory, files)
    assert load_task_directory(directory).files.keys() == REQUIRED_FILES | files.keys()


def test_referenced_symlink_is_followed_without_key_files(tmp_path):
    directory = write_task_directory(tmp_path / "task", evaluator_py=f"{EVALUATOR}\nDATA = 'data'")
    write_files(tmp_path / "shared", {"a.csv": "1", "server.pem": KEY})
    (directory / "data").symlink_to(tmp_path / "shared")
    assert load_task_directory(directory).files.keys() == REQUIRED_FILES | {"data/a.csv"}


@pytest.mark.parametrize(
    ("prompt", "name"),
    [
        ("{template_dir: prompts, system_message: packing}", "packing"),
        ("{template_dir: examples/task/prompts, system_message: packing}", "packing"),
        ("{template_dir: prompts}", "system_message"),
    ],
)
def test_system_message_resolves_to_template_text(tmp_path, prompt, name):
    directory = write_task_directory(tmp_path / "task", config_yaml=f"prompt: {prompt}")
    write_files(directory, {f"prompts/{name}.txt": "\ufeffPack the circles.\r\n"})
    task = load_task_directory(directory)
    assert task.config.system_message == "Pack the circles.\n" and f"prompts/{name}.txt" in task.files


def test_missing_template_is_rejected(tmp_path):
    config = "prompt: {template_dir: prompts, system_message: packing}"
    directory = write_task_directory(tmp_path / "task", config_yaml=config)
    with pytest.raises(UsageError, match=r"names the template prompts/packing\.txt, which is missing"):
        load_task_directory(directory)


def test_config_keys_are_redacted_and_task_copy_has_same_hash(tmp_path):
    key = "sk-" + "a1" * 12
    config = f"evaluator: {{evaluator_args: {{api_key: {KEY}, size: 3}}}}\nprompt: {{system_message: Use {key} now.}}"
    task = load_task_directory(write_task_directory(tmp_path / "task", config_yaml=config))
    assert task.config.evaluator_args == {"size": 3} and key not in str(task)
    write_files(tmp_path / "copy", {name: data.decode() for name, data in task.files.items()})
    assert load_task_directory(tmp_path / "copy").sha256 == task.sha256
