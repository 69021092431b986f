"""Collectors, which step envs, call callbacks and store the transitions."""
