"""The `aserve` command."""
