"""Readers of file metadata, one module a format. None of them reads tokens or unpickles."""
