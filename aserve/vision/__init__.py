"""Images: their preprocessing, in child processes of the frontend, and the ranks' encoders."""
