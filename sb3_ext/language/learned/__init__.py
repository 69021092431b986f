"""Shaping by a model of how well an episode fits a sentence (LEARN: Goyal, Niekum and Mooney, 2019)."""
