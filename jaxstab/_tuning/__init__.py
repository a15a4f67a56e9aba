"""Hyperparameters by gradient descent, or from a grid."""
