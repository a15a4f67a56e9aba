"""All pairs of a linear smoother in one GPU kernel."""
