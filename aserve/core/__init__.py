"""What the frontend and the ranks both speak. Nothing here imports torch."""
