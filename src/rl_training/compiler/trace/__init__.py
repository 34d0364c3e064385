"""Recording what a PyTorch function does."""
