"""Fine-tuning: the train step, the Trainer around it, and its data."""
