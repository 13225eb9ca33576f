"""`aserve run-batch`: the requests of one file, answered into another."""
