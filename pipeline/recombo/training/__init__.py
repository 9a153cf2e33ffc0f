"""One plain PyTorch training loop, shared by every fit."""
