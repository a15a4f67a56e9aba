"""The coverage studies: who covers the truth, and how wide they are."""
