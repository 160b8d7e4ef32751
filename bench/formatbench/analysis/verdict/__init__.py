"""Select a store from a result, and collect the evidence for that selection."""
