"""Proved intervals for any learner, by betting on rows in turn. docs/certificates.md has the proofs."""
