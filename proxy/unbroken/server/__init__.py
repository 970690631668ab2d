"""The front door: it admits a request and sets up its turn. Start reading at `proxy`."""
