"""What patch() and audit() share: the ways to turn them on, and the lookup of the settings in force."""
