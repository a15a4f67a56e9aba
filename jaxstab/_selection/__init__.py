"""Comparing learners, and choosing among them."""
