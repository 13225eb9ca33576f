"""What the front and the ranks both speak. Nothing here imports torch."""
