"""A whole turn, free of I/O: time, chance and shared state are passed in. Start at `rule`, then `turn`."""
