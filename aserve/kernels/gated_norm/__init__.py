"""The gated RMSNorm after a recurrence."""
