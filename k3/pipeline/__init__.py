"""What happens before a run's first stage and after its last, whichever launcher started it."""
