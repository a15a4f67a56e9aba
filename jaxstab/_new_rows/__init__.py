"""Fits, intervals and values at new rows."""
