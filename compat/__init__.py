"""Runs real agents and libraries against a provider that breaks, with and without the proxy."""
