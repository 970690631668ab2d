class UserError(Exception):
    """Its text is the whole message for the user, and a command that meets it ends with that."""
