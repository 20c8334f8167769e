"""Actors that are processes of this machine. `main` runs in them, and the rest in the learner."""
