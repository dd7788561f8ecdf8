"""Top-ups: the ways of paying one, and the one settlement that credits and reverses them."""
