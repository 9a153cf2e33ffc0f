"""Deals rows to the splits, and audits the deal."""
