"""The studies: the arguments of ``ablate``, what to tabulate, and the published figures."""

from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.studies.measures import (
    Measure,
    at_peak_of_mean,
    collapses,
    column,
    last,
    of_metric,
    of_scores,
)
from benchmarks.studies.metrics import ByEpisode, ExactValueError, LeftRate, Toxicity


@dataclass(frozen=True)
class Study:
    """
    :param arguments: For ``ablate``.
    :param measures: The table's columns.
    :param curves: Metrics, ``Score`` or ``Gap`` to plot over training. If none, the measures are plotted
        against the swept setting.
    :param published: For a variant, what the source reports under each column.
    :param truth: A level to mark in a curve's plot.
    """

    arguments: dict[str, Any]
    measures: dict[str, Measure]
    curves: tuple[str, ...] = ()
    published: dict[str, dict[str, str]] = field(default_factory=dict)
    truth: dict[str, float] = field(default_factory=dict)

    def resized(self, **arguments: Any) -> "Study":
        return replace(self, arguments=self.arguments | arguments)


def _by_variant(columns: list[str], **rows: list[str]) -> dict[str, dict[str, str]]:
    return {variant: dict(zip(columns, row, strict=True)) for variant, row in rows.items()}


def _constant_epsilon(epsilon: float) -> dict[str, float]:
    return {"exploration_initial_eps": epsilon, "exploration_final_eps": epsilon}


PAIR = ("dqn", "double")
COMMON = {
    "gamma": 0.99,
    "train_freq": 1,
    "learning_rate": 1e-3,
    "batch_size": 32,
    "compile": True,
    "device": "cpu",
}
SCORE_AND_GAP = {
    "Last-3 score": column("score"),
    "Best score": column("best_score"),
    "Final gap": column("final_gap"),
    "Mean gap": column("mean_gap"),
}

LEFT_MEASURES = {
    "LEFT (%), last 50 episodes": last("LEFT (%)", 5),
    "LEFT (%), episodes 100 to 300": of_metric("LEFT (%)", lambda rates: rates.loc[110:300].mean()),
    "LEFT (%), peak": at_peak_of_mean("LEFT (%)"),
    "Q(A, LEFT), final": last("Q(A, LEFT)"),
    "Q(A, LEFT), peak": at_peak_of_mean("Q(A, LEFT)"),
}
MAX_BIAS = Study(
    {
        "env": "MaxBiasMDP-v0",
        "variants": PAIR,
        "seeds": 30,
        "episodes": 800,
        "steps": 1600,  # no episode has more than two
        "evaluations": 4,
        "gap_kwargs": {"n_states": 20},
        "metrics": LeftRate,
        "hyperparams": COMMON
        | _constant_epsilon(0.1)
        | {"learning_rate": 5e-3, "buffer_size": 10_000, "learning_starts": 64, "target_update_interval": 100}
        | {"policy_kwargs": {"net_arch": [32, 32]}},
    },
    LEFT_MEASURES,
    curves=("LEFT (%)", "Q(A, LEFT)"),
    published=_by_variant(
        [name for name in LEFT_MEASURES if "300" not in name],
        dqn=["22.9", "about 80", "-0.023", "+0.17"],
        double=["17.6", "about 50", "-0.044", "near 0"],
    ),
    # Exploration alone goes LEFT in epsilon / 8 of the episodes, and B's mean reward is discounted once.
    truth={"LEFT (%)": 1.25, "Q(A, LEFT)": -0.099},
)


def _max_bias_sweep(argument: str, values: list[float]) -> Study:
    measures = {
        "LEFT (%), all episodes": of_metric("LEFT (%)", lambda rates: rates.mean()),
        "Q(A, LEFT), mean over training": of_metric("Q(A, LEFT)", lambda values: values.mean()),
    }
    return Study(MAX_BIAS.arguments | {"sweep": {f"env_kwargs.{argument}": values}}, measures)


MINIPONG = Study(
    {
        "env": "MiniPong-v0",
        "env_kwargs": {"board_size": 20, "cell_size": 1, "n_frames": 4, "max_episode_steps": 360},
        "seeds": 5,
        "steps": 50_000,
        "evaluations": 10,
        "gap_kwargs": {"epsilon": 0.02},
        "hyperparams": COMMON
        | {"buffer_size": 20_000, "learning_starts": 1000, "train_freq": 2, "target_update_interval": 1000}
        | {"exploration_fraction": 0.3, "exploration_final_eps": 0.05, "policy": "CnnPolicy"}
        | {
            "policy_kwargs": {
                "features_extractor_class": "SmallCNN",
                "features_extractor_kwargs": {"features_dim": 128, "strides": [2, 2]},
                "stream_arch": [128],
            }
        },
    },
    SCORE_AND_GAP,
    curves=("Score", "Gap"),
    published=_by_variant(
        list(SCORE_AND_GAP),
        dqn=["7.52", "10.00", "+0.114", "-0.217"],
        double=["7.59", "10.00", "-0.322", "-0.507"],
        dueling=["7.06", "9.83", "+0.110", "-0.264"],
        both=["7.61", "9.78", "-0.336", "-0.679"],
    ),
    truth={"Gap": 0},
)

GUIDE = COMMON | {"batch_size": 64, "loss": "mse", "max_grad_norm": None, "target_update_interval": 1000}
CARTPOLE = Study(
    {
        "env": "CartPole-v1",
        "variants": PAIR,
        "seeds": 5,
        "steps": 100_000,
        "evaluations": 20,
        "metrics": ByEpisode,
        "hyperparams": GUIDE
        | {"buffer_size": 50_000, "learning_starts": 1000, "policy_kwargs": {"net_arch": [64, 64]}}
        | {"exploration_schedule": "ExponentialSchedule(1.0, 0.02, 30_000)"},
    },
    {
        "Last-3 score": column("score"),
        "Mean score over training": of_scores(lambda scores: scores.mean()),
        "Collapses": of_scores(collapses),
        "Episodes": column("episodes"),
        "Mean gap": column("mean_gap"),
    },
    curves=("Score", "Gap", "Training return"),
    published={"dqn": {"Last-3 score": "500"}, "double": {"Last-3 score": "500", "Collapses": "fewer"}},
    truth={"Gap": 0},
)
LUNARLANDER = Study(
    {
        "env": "LunarLander-v3",
        "variants": PAIR,
        "seeds": 5,
        "episodes": 800,
        "steps": 90_000,
        "evaluations": 6,
        "metrics": ByEpisode,
        "hyperparams": GUIDE
        | {"buffer_size": 100_000, "learning_starts": 5000, "policy_kwargs": {"net_arch": [256, 256]}}
        | {"exploration_schedule": "ExponentialSchedule(1.0, 0.05, 200_000)"},
    },
    {
        "Training return, last 100 episodes": last("Training return", 4),
        "Last-3 score": column("score"),
        "Episodes": column("episodes"),
        "Mean gap": column("mean_gap"),
    },
    curves=("Training return", "Score", "Gap"),
    published=_by_variant(["Training return, last 100 episodes"], dqn=["dips to -120"], double=["near -85"]),
    truth={"Gap": 0},
)

CORRIDOR = Study(
    {
        "env": "Corridor-v0",
        # Short random walks from random cells: both heads learn from the same data, which covers every state.
        "env_kwargs": {"random_start": True, "max_episode_steps": 20},
        "sweep": {"env_kwargs.n_noops": [1, 6, 16]},
        "variants": ("double", "both"),
        "seeds": 6,
        "steps": 15_000,
        "evaluations": 3,
        "gap_kwargs": {"max_steps": 2000},
        "metrics": ExactValueError,
        "hyperparams": COMMON
        | _constant_epsilon(1.0)
        | {"buffer_size": 15_000, "learning_starts": 500, "target_update_interval": 100, "loss": "mse"}
        # At 0.99 the values diverge with either head, and the error would measure only how fast.
        | {"gamma": 0.9}
        # Dueling splits the second layer into two streams of about 25 units.
        | {"policy_kwargs": {"net_arch": [50, 50]}},
    },
    {
        "Squared error, last 2,500 steps": last("Squared error", 5),
        "Squared error, mean over training": of_metric("Squared error", lambda errors: errors.mean()),
        "Parameters": column("parameters"),
    },
    curves=("Squared error",),
)

DRUG_DOSING = Study(
    {
        "env": "DrugDosing-v0",
        "sweep": {"env_kwargs.noise": [0.1, 1.0]},
        "variants": PAIR,
        "seeds": 8,
        "steps": 10_000,
        "evaluations": 5,
        "metrics": Toxicity,
        "hyperparams": COMMON
        | {"buffer_size": 10_000, "learning_starts": 500, "target_update_interval": 250}
        | {
            "exploration_fraction": 0.3,
            "exploration_final_eps": 0.05,
            "policy_kwargs": {"net_arch": [64, 64]},
        },
    },
    {
        "Last-3 score": column("score"),
        "Mean gap": column("mean_gap"),
        "Toxicity events in training": last("Toxicity events in training"),
        "Greedy toxicity (%)": last("Greedy toxicity (%)"),
    },
    curves=("Score", "Gap", "Toxicity events in training"),
    truth={"Gap": 0},
)

# The quick ones first.
STUDIES = {
    "max_bias": MAX_BIAS,
    "corridor": CORRIDOR,
    "drug_dosing": DRUG_DOSING,
    "max_bias_noise": _max_bias_sweep("noise", [0, 0.3, 1, 3]),
    "max_bias_actions": _max_bias_sweep("n_actions", [2, 8, 32]),
    "cartpole": CARTPOLE,
    "minipong": MINIPONG,
    "lunarlander": LUNARLANDER,
}
