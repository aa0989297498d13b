"""TE's known bugs: a TOML file for each subject, a script for each bug, and the answers."""
