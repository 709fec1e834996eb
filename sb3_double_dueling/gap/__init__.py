"""The prediction gap: what a Q-learner predicts, minus what its greedy policy then earns."""
