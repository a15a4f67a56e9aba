"""Stability measured on fresh samples, or as curves from one."""
