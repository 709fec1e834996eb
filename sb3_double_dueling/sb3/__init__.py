"""The adapter to Stable-Baselines3: its base class, its loop, its files and its envs."""
