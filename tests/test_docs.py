"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_double_dueling.sb3.base import DoubleDuelingBase
from tests.helpers import examples

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
MAX_STEPS = 300


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if examples(page)])
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for owner in (DoubleDuelingBase, OffPolicyAlgorithm):

        def learn(self, total_timesteps=MAX_STEPS, *args, original=owner.learn, **kwargs):
            return original(self, min(total_timesteps, MAX_STEPS), *args, **kwargs)

        monkeypatch.setattr(owner, "learn", learn)
    namespace = {"__name__": "__main__"}
    for code in examples(PAGES[name]):
        exec(compile(code, name, "exec"), namespace)
    assert len(namespace) > 2


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = PAGES[name]
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / link if link else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
