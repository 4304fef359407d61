"""Reading and writing Hugging Face's files, a tensor at a time."""
