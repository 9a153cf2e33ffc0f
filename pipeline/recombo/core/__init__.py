"""Errors, settings, files, storage and the journal. It imports nothing else of recombo."""
