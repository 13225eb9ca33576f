"""The scheduler: events in, step plans out. No torch, no asyncio, no MPI."""
