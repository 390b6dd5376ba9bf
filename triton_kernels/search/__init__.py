"""The steps of a search that lie between its scans: they keep launches few and waits rare."""
