"""All that knows torch's `DataLoader`."""
