"""Step plans in, sampled tokens out. Everything here runs on the device thread."""
