"""How well an agent plays, and why not better."""
