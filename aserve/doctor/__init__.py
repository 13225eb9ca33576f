"""The checks of `aserve doctor`, which run in rank processes."""
