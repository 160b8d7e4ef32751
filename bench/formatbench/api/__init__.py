"""`inspect`, `run`, `tune` and `convert` as functions. The commands of those names call them."""
