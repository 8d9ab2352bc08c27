"""What is kept on disk: weights files and checkpoints, in safetensors and JSON."""
