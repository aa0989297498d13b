"""The pytest files that users run, one subject a file. Every check runs on every target."""
