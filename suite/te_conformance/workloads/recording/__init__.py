"""Checkpoints that one stack records and another replays."""
