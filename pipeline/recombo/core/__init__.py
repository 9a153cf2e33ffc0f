"""Errors, settings, files, storage, precision and the result cache. Imports no other layer."""
