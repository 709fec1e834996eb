"""The numbers of the general recipe, in rl_zoo3's words. ``config/recipe.py`` fits them to an env."""

from typing import Any

#: For vector, Discrete and Dict observations, and a run of this length.
VECTORS: dict[str, Any] = {
    "n_timesteps": 100_000,
    # Acting for several envs at once is cheaper. Another number keeps these updates per env step.
    "n_envs": 4,
    "train_freq": 1,
    "gradient_steps": 1,
    "batch_size": 128,
    "learning_rate": "lin_1.5e-3",
    "loss": "mse",
    "max_grad_norm": 10,
    "gamma": 0.99,
    "n_steps": 4,
    "cut_returns": True,
    # These two grow with the square root of the run's length.
    "learning_starts": 1_000,
    "target_update_interval": 150,
    "exploration_fraction": 0.1,
    "exploration_final_eps": 0.01,
    "exploration_repeat": 40,
    "normalize_observations": True,
    "normalize_rewards": True,
    "layer_norm": True,
    "policy_kwargs": {
        "net_arch": [128, 64],
        # Decay helps on LunarLander. With a higher gamma, it blurs small advantages.
        "optimizer_class": "th.optim.AdamW",
        "optimizer_kwargs": {"weight_decay": 0.25},
    },
}
#: For pixels.
IMAGES: dict[str, Any] = VECTORS | {
    "batch_size": 32,
    "learning_rate": "lin_1e-3",
    "n_steps": 5,
    "learning_starts": 500,
    "target_update_interval": 250,
    "exploration_final_eps": 0.02,
    "policy_kwargs": {"net_arch": [128, 128]},
}
#: For three axes of flags or small integers.
GRIDS: dict[str, Any] = IMAGES | {
    # A wasted move must cost enough to show, or the greedy policy stands still.
    "gamma": 0.95,
    # Rewards are often rare, and a repeated move only pushes against a wall.
    "learning_starts": 10_000,
    "exploration_fraction": 0.5,
    "exploration_final_eps": 0.05,
    "exploration_repeat": 1,
}

#: In a longer run, the horizon of a lower gamma grows with the square root of the length, up to this one's.
LONG_RUN_GAMMA = 0.99
#: The largest share of a run that passes before the first update.
MAX_WARM_UP = 0.25
#: The packages whose envs get ``n_envs`` copies, since those are known to share nothing. Others get one.
INDEPENDENT_ENVS = ("gymnasium.envs.", "sb3_double_dueling.envs", "ale_py.", "minatar.", "minigrid.")
#: Of QR-DQN.
N_QUANTILES = 25
#: The buffer holds the whole run, within these numbers of steps and these bytes of observations.
MIN_BUFFER_SIZE, MAX_BUFFER_SIZE, MAX_BUFFER_BYTES = 100_000, 1_000_000, 4 * 10**9
#: An image whose first frame has no larger value is a grid of codes, and is not divided by 255.
MAX_GRID_VALUE = 32
