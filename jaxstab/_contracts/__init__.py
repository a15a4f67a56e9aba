"""What a learner, its refits, a transform and a loss are."""
