"""``tune``: a search for better settings, whose winner is judged on fresh seeds."""
