"""Leaving the proxy on: a user service, and agents' own settings pointed at it, both reversibly."""

from unbroken.errors import UserError


class SetupError(UserError):
    """Its text quotes nothing from a file."""
