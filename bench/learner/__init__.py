"""The PPO learner that the training races share, wherever a library lets us bring our own."""
