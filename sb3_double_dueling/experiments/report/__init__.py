"""A study's report, built from its files alone."""
