"""`python -m gradops selftest`."""
