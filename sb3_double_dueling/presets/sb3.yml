# The constructors' defaults, which are SB3's and sb3-contrib's, in rl_zoo3's format.

default:
  n_timesteps: 100000

atari:
  n_timesteps: 10000000
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
  # AtariWrapper skips frames itself, and the ALE/...-v5 ids would do so again.
  env_kwargs: {frameskip: 1}
  frame_stack: 4
  policy: CnnPolicy
