"""The manual's examples run, and its links lead somewhere."""

import re
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from matplotlib.figure import Figure
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

import sb3_double_dueling
from sb3_double_dueling import measure_prediction_gap
from sb3_double_dueling.sb3.base import DoubleDuelingBase
from tests import shell

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
MAX_STEPS = 300
SHORT_GAP = measure_prediction_gap.__kwdefaults__ | {"n_streams": 2, "max_steps": 1_000}


def blocks(page):
    """The language and the text of each example, in the order that a reader meets them."""
    return re.findall(r"^```(python|bash)\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.fixture
def new_folder(tmp_path, monkeypatch):
    """An empty folder to work in, whose modules and env ids are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)
    gym.registry.pop("MyEnv-v0", None)


@pytest.fixture
def short_runs(monkeypatch):
    # Drawing the reports' figures would take half of the time, and has tests of its own.
    monkeypatch.setattr(Figure, "savefig", lambda *args, **kwargs: None)
    for owner in (DoubleDuelingBase, OffPolicyAlgorithm):

        def learn(self, total_timesteps=MAX_STEPS, *args, original=owner.learn, **kwargs):
            return original(self, min(total_timesteps, MAX_STEPS), *args, **kwargs)

        monkeypatch.setattr(owner, "learn", learn)


@pytest.mark.usefixtures("new_folder", "short_runs")
@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if blocks(page)])
def test_examples_run(name, monkeypatch):
    namespace = {"__name__": "__main__"}
    for language, code in blocks(PAGES[name]):
        if language == "bash":
            with monkeypatch.context() as patch:
                patch.setattr(measure_prediction_gap, "__kwdefaults__", SHORT_GAP)
                for words in shell.commands(code):
                    print("$", *words)
                    shell.run(words)
        elif file := re.match(r"# (\w+\.py)\n", code):  # the reader saves this one
            Path(file[1]).write_text(code, encoding="utf-8")
        else:
            exec(compile(code, name, "exec"), namespace)


@pytest.mark.usefixtures("new_folder")
@pytest.mark.parametrize(
    "command",
    [
        "sb3-double-dueling train CartPole-v1 --no-such-option",
        "sb3-double-dueling train CartPole-v1 --set gama=0.9",
        "sb3-double-dueling export no_such_file.zip",
        "python -m benchmarks.no_such_module",
        "pip install '.[no_such_extra]'",
        "make no_such_target",
        "pytest && no_such_program",
    ],
)
def test_a_wrong_command_would_fail(command):
    with pytest.raises((AssertionError, SystemExit)):
        for words in shell.commands(command):
            shell.run(words)


def test_the_api_page_lists_every_public_name():
    listed = re.findall(r"^- \[`(\w+)", PAGES["api.md"].read_text(encoding="utf-8"), re.MULTILINE)
    assert set(sb3_double_dueling.__all__) <= set(listed)


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = PAGES[name]
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / link if link else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
