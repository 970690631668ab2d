"""Framing: how events are cut from a byte stream, and how one is written back."""
