"""The decisions, free of I/O: time and randomness are passed in. Start reading at `gate`."""
