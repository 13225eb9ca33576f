"""The recurrences of Mamba-2 and Gated DeltaNet."""
