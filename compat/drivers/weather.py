"""What the Python drivers share. Each is run as `DRIVER FUNCTION PROMPT`, and prints its final answer."""

import subprocess

DESCRIPTION = "Read a weather station."
SCHEMA = {"type": "object", "properties": {"station": {"type": "string"}}, "required": ["station"]}
FUNCTION = {"name": "lookup", "description": DESCRIPTION, "parameters": SCHEMA}
ANTHROPIC_TOOL = {"name": "lookup", "description": DESCRIPTION, "input_schema": SCHEMA}


def lookup(station: str) -> str:
    """Read a weather station."""
    return subprocess.check_output(["./lookup", station], text=True)
