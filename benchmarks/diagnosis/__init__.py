"""Whether diagnose finds causes that were planted, and leaves healthy runs alone."""
