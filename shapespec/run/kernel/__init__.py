"""What every part of a dry run builds on: the session, its events, its budget and its patches."""
