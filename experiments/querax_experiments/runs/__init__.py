"""Plans, runs and stores attacks and training."""
