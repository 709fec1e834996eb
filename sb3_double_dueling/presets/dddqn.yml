# Presets for DoubleDuelingDQN, in rl_zoo3's format. Any other env gets recipe.py.

# Shorter than the recipe's run, since only the last few steps before a return matter.
MiniPong-v0:
  recipe: true
  n_timesteps: 36000
  gamma: 0.95

Corridor-v0:
  recipe: true
  # From the far end, exploration seldom finds the goal.
  env_kwargs: {random_start: true}

Acrobot-v1:
  n_timesteps: 100000
  policy: MlpPolicy
  n_envs: 4
  normalize_observations: false
  normalize_rewards: true
  learning_rate: lin_1.5e-3
  loss: huber
  batch_size: 128
  buffer_size: 20000
  learning_starts: 1000
  n_steps: 5
  train_freq: 1
  gradient_steps: 2
  target_update_interval: 64
  exploration_fraction: 0.05
  exploration_final_eps: 0.0
  policy_kwargs: {net_arch: [256, 256]}

# Untuned.
atari:
  n_timesteps: 10000000
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
  # AtariWrapper skips frames itself, and the ALE/...-v5 ids would do so again.
  env_kwargs: {frameskip: 1}
  frame_stack: 4
  policy: CnnPolicy
  learning_rate: 1.0e-4
  batch_size: 32
  buffer_size: 1000000
  learning_starts: 100000
  train_freq: 4
  target_update_interval: 1000
  exploration_fraction: 0.1
  exploration_final_eps: 0.01
