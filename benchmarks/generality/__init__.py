"""One recipe on 15 tasks with no tuning, beside stock DQN and PPO at their defaults."""
