"""Backends, places, contexts and events; submission and ordering; discovery; the kernel table."""
