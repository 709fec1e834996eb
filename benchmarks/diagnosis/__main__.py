"""Plants causes of failure in the recipe, diagnoses each run from its file, and follows the first advice."""

import argparse
import hashlib
import tempfile
from collections.abc import Mapping
from pathlib import Path

from sb3_double_dueling import DoubleDuelingDQN, diagnose, evaluate
from sb3_double_dueling.common.formats import number

from .cases import ENVS, GOOD, HEALTHY, PLANTED, Case

#: The rules and the cases were written on seeds below 202.
SEED = 202


def trained(env: str, seed: int, settings: Mapping[str, object], folder: Path) -> DoubleDuelingDQN:
    settings = {"n_timesteps": ENVS[env].steps, **settings}
    name = hashlib.sha1(repr([env, seed, sorted(settings.items())]).encode()).hexdigest()
    if not (path := folder / f"{name}.zip").exists():
        model = DoubleDuelingDQN.from_preset(ENVS[env].make, seed=seed, verbose=0, device="cpu", **settings)
        model.learn().save(path)
    return DoubleDuelingDQN.load(path, device="cpu")


def examine(case: Case, seed: int, folder: Path) -> tuple[list[str], list[float]]:
    """The names of the findings, the score and, for a planted cause, the score after the first advice."""
    env, models = ENVS[case.env], [trained(case.env, seed, case.settings, folder)]
    findings = diagnose(models[0], env.make, seed, max_steps=models[0].num_timesteps // 10)
    if findings and case.cause:
        models.append(trained(case.env, seed, case.settings | findings[0].overrides, folder))
    scores = [evaluate(model, env.make, env.episodes, seed + 1).mean for model in models]
    return [finding.name for finding in findings], scores


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.diagnosis", description=__doc__)
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--models", type=Path, help="keeps the models; empty it when training changes")
    args = parser.parse_args()
    found = raised = 0
    flagged: dict[bool, list[bool]] = {True: [], False: []}
    runs = [(case, args.seed) for case in PLANTED + HEALTHY] + [(case, args.seed + 1) for case in HEALTHY]
    print("| Planted | Env | Findings | Score, and after the advice |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for case, seed in runs:
            names, scores = examine(case, seed, args.models or Path(scratch))
            found += case.cause in names[:2]
            raised += scores[-1] > scores[0]
            if not case.cause:
                flagged[scores[0] >= GOOD[case.env]].append(bool(names))
            cells = case.cause, case.env, ", ".join(names), " to ".join(map(number, scores))
            print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\nThe planted cause is among the first two findings in {found} of {len(PLANTED)} runs.")
    print(f"The first finding's advice raises the score in {raised} of {len(PLANTED)}.")
    for is_good, kind in ((True, "are healthy"), (False, "fall short")):
        print(
            f"Of {len(flagged[is_good])} unchanged runs that {kind}, {sum(flagged[is_good])} get a finding."
        )


if __name__ == "__main__":
    main()
