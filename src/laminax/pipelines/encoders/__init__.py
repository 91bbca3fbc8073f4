"""Text encoders on users' files: fine-tuning, predicting and embedding."""
