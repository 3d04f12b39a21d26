"""The buffer: streams, admission, staleness and the ledger, all kept in Redis."""
