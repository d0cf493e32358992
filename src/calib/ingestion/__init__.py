"""Ingestion: find the files, decide which need reading, read them in workers, store the results."""
