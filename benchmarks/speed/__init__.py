"""Env steps per second of ``learn()``, beside SB3 and other peers."""
