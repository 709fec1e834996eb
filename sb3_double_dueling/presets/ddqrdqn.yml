# Presets for DoubleDuelingQRDQN, in rl_zoo3's format. All entries are untuned. Any other env gets recipe.py.

MiniPong-v0:
  n_timesteps: 25000
  policy: CnnPolicy
  learning_rate: 5.0e-4
  batch_size: 32
  buffer_size: 25000
  learning_starts: 1000
  train_freq: 2
  target_update_interval: 250
  exploration_fraction: 0.3
  exploration_final_eps: 0.05
  policy_kwargs: {n_quantiles: 25}

Corridor-v0:
  recipe: true
  # From the far end, exploration seldom finds the goal.
  env_kwargs: {random_start: true}

CartPole-v1:
  n_timesteps: 50000
  policy: MlpPolicy
  learning_rate: 2.3e-3
  batch_size: 64
  buffer_size: 100000
  learning_starts: 1000
  train_freq: 256
  gradient_steps: 128
  target_update_interval: 10
  exploration_fraction: 0.16
  exploration_final_eps: 0.04
  policy_kwargs: {net_arch: [256, 256], n_quantiles: 10}

LunarLander-v3:
  n_timesteps: 100000
  policy: MlpPolicy
  learning_rate: 6.3e-4
  batch_size: 128
  buffer_size: 50000
  learning_starts: 0
  train_freq: 4
  gradient_steps: -1
  target_update_interval: 250
  exploration_fraction: 0.12
  exploration_final_eps: 0.1
  policy_kwargs: {net_arch: [256, 256], n_quantiles: 25}

Acrobot-v1:
  n_timesteps: 100000
  policy: MlpPolicy
  learning_rate: 6.3e-4
  batch_size: 128
  buffer_size: 50000
  learning_starts: 0
  train_freq: 4
  gradient_steps: -1
  target_update_interval: 250
  exploration_fraction: 0.12
  exploration_final_eps: 0.1
  policy_kwargs: {net_arch: [256, 256], n_quantiles: 25}

MountainCar-v0:
  n_timesteps: 120000
  policy: MlpPolicy
  learning_rate: 4.0e-3
  batch_size: 128
  buffer_size: 10000
  learning_starts: 1000
  gamma: 0.98
  train_freq: 16
  gradient_steps: 8
  target_update_interval: 600
  exploration_fraction: 0.2
  exploration_final_eps: 0.07
  policy_kwargs: {net_arch: [256, 256], n_quantiles: 25}

atari:
  n_timesteps: 10000000
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
  # AtariWrapper skips frames itself, and the ALE/...-v5 ids would do so again.
  env_kwargs: {frameskip: 1}
  frame_stack: 4
  policy: CnnPolicy
  learning_rate: 5.0e-5
  batch_size: 32
  buffer_size: 1000000
  learning_starts: 50000
  train_freq: 4
  target_update_interval: 10000
  exploration_fraction: 0.025
  exploration_final_eps: 0.01

minatar: &minatar
  n_timesteps: 1000000
  policy: CnnPolicy
  learning_rate: 2.5e-4
  batch_size: 32
  buffer_size: 100000
  learning_starts: 5000
  train_freq: 4
  target_update_interval: 1000
  exploration_fraction: 0.1
  exploration_final_eps: 0.01
  policy_kwargs: {n_quantiles: 50}
MinAtar/Asterix-v0: *minatar
MinAtar/Asterix-v1: *minatar
MinAtar/Breakout-v0: *minatar
MinAtar/Breakout-v1: *minatar
MinAtar/Freeway-v0: *minatar
MinAtar/Freeway-v1: *minatar
MinAtar/Seaquest-v0: *minatar
MinAtar/Seaquest-v1: *minatar
MinAtar/SpaceInvaders-v0: *minatar
MinAtar/SpaceInvaders-v1: *minatar
