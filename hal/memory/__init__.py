"""Bytes only: allocators, the caching pool, and the record of who uses each allocation."""
