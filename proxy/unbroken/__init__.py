"""A reverse proxy that keeps an AI agent's turn alive when a provider's stream breaks."""

__version__ = "0.1.0"
