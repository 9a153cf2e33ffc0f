"""Fine-tunes a pretrained encoder as the shared body of g."""
