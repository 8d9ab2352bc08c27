"""A Hugging Face Trainer, on the Builder."""
