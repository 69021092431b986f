"""Building, training, resuming and evaluating a run."""
