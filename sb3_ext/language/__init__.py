"""Rewards from a sentence: by a plan of events that `reader` finds in it, or by a model that was `learned`."""
