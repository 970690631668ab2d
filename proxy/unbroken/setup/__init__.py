"""Leaving the proxy on: a user service, and agents' own settings pointed at it, both reversibly."""


class SetupError(Exception):
    """Its text is the whole message for the user, and quotes nothing from a file."""
