import os
import signal

import torch

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MPLBACKEND", "Agg")
# The tests' nets are tiny, and pytest-xdist already uses every core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
# Under nohup the tests and their children would inherit an ignored SIGHUP, which some of them send.
if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)
