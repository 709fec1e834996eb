"""The published experiments, as data for ``ablate``. See docs/results.md."""
