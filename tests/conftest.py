import os

import torch

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("MPLBACKEND", "Agg")
# The tests' nets are tiny, and pytest-xdist already uses every core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
