"""Samples, their sources, their splits and their Parquet files."""
