"""One file per command. Its `main` claims `out` and makes all its checks before any long work."""
