"""Learners, which turn batches into updates: in torch, which is the definition, or on the fused engine."""
