# Presets for DoubleDuelingDQN, in rl_zoo3's format. Any other env gets recipe.py.

MiniPong-v0:
  n_timesteps: 28000
  policy: CnnPolicy
  # Acting for four envs at once is cheaper, and only the last few steps before a return matter.
  n_envs: 4
  gamma: 0.9
  learning_rate: 5.0e-4
  buffer_size: 28000
  learning_starts: 500
  train_freq: 1
  target_update_interval: 250
  exploration_fraction: 0.15
  exploration_final_eps: 0.05

# Untuned.
MaxBiasMDP-v0: &toy
  n_timesteps: 20000
  policy: MlpPolicy
  learning_rate: 5.0e-4
  batch_size: 64
  buffer_size: 50000
  learning_starts: 1000
  train_freq: 4
  target_update_interval: 250
  exploration_fraction: 0.3
  exploration_final_eps: 0.1

# Untuned.
DrugDosing-v0:
  <<: *toy
  n_timesteps: 50000

# Untuned.
Corridor-v0:
  <<: *toy
  n_timesteps: 50000
  # From the far end, exploration does not find the goal.
  env_kwargs: {random_start: true}

LunarLander-v3: &control
  n_timesteps: 100000
  policy: MlpPolicy
  n_envs: 4
  normalize_observations: false
  normalize_rewards: true
  learning_rate: lin_2e-3
  loss: mse
  batch_size: 128
  buffer_size: 50000
  learning_starts: 1000
  n_steps: 4
  train_freq: 1
  gradient_steps: 2
  target_update_interval: 250
  exploration_fraction: 0.1
  exploration_final_eps: 0.02
  policy_kwargs: {net_arch: [256, 256]}

Acrobot-v1:
  <<: *control
  learning_rate: lin_1.5e-3
  loss: huber
  buffer_size: 20000
  n_steps: 5
  target_update_interval: 64
  exploration_fraction: 0.05
  exploration_final_eps: 0.0

CartPole-v1:
  <<: *control
  n_timesteps: 50000
  normalize_observations: true
  normalize_rewards: false
  batch_size: 64
  buffer_size: 10000
  n_steps: 16
  exploration_fraction: 0.4
  exploration_final_eps: 0.1
  policy_kwargs: {net_arch: [64, 64]}

MountainCar-v0:
  <<: *control
  n_timesteps: 120000
  normalize_observations: true
  normalize_rewards: false
  learning_rate: lin_3e-3
  max_grad_norm: 1
  n_steps: 5
  target_update_interval: 64
  exploration_final_eps: 0.01
  # With ReLU, many more seeds never reach the goal.
  policy_kwargs: "dict(net_arch=[128, 128], activation_fn=nn.SiLU)"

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

# Untuned.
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
