"""Settings, the update, and the owners of training's state. They know no file and no SB3 algorithm."""
