"""The dry run: real code and host data, with abstract weights and device memory."""
