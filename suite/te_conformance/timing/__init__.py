"""All of speed: the timer, what is timed, and the verdict against a baseline."""
