"""How close is close enough. Pure functions; each limit has its reason beside it."""
