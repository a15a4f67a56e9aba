"""The engine, which runs refits in tiles and names no learner."""
