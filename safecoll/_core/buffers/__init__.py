"""What a safe tensor is, and how an unsafe one is staged, sent and written back."""
