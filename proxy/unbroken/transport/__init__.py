"""Carries out a turn's commands over HTTP. Every use of aiohttp's insides is here."""
