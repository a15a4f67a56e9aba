"""The interval on one learner's risk."""
