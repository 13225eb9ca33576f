"""Any causal model of transformers, run by its own definition around aserve's layers."""
