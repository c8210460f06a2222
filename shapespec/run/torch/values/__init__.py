"""What is known of the values in an abstract tensor, and how the rest is drawn."""
