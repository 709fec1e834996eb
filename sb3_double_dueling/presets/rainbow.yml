# A Rainbow-style agent, in rl_zoo3's format: Double, dueling, quantiles, noisy layers, priorities
# and 3-step returns. All entries are untuned.
algo: ddqrdqn

# Any other env. The observation space decides the policy.
default: &rainbow
  n_timesteps: 100000
  noisy: true
  prioritized_replay: true
  n_steps: 3
  # The noisy layers explore, so there is no epsilon.
  exploration_initial_eps: 0.0
  exploration_final_eps: 0.0
  learning_rate: 5.0e-4
  batch_size: 64
  buffer_size: 100000
  learning_starts: 1000
  train_freq: 4
  target_update_interval: 250
  max_grad_norm: 10
  policy_kwargs: {n_quantiles: 25}

MiniPong-v0:
  <<: *rainbow
  n_timesteps: 25000
  policy: CnnPolicy
  batch_size: 32
  buffer_size: 25000
  train_freq: 2

Corridor-v0:
  <<: *rainbow
  # From the far end, exploration does not find the goal.
  env_kwargs: {random_start: true}

atari:
  <<: *rainbow
  n_timesteps: 10000000
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
  # AtariWrapper skips frames itself, and the ALE/...-v5 ids would do so again.
  env_kwargs: {frameskip: 1}
  frame_stack: 4
  policy: CnnPolicy
  learning_rate: 6.25e-5
  batch_size: 32
  buffer_size: 1000000
  learning_starts: 20000
  target_update_interval: 8000
  policy_kwargs: {n_quantiles: 200}

minatar: &minatar
  <<: *rainbow
  n_timesteps: 1000000
  policy: CnnPolicy
  learning_rate: 2.5e-4
  batch_size: 32
  learning_starts: 5000
  target_update_interval: 1000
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
