"""Compare saved runs, and detect step changes in a series of them."""
