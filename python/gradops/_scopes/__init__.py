"""What patch() and audit() share: the ways to turn them on, and the question which settings are in force."""
