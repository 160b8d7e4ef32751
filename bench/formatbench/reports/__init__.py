"""Tables, figures and documents, generated from saved results only."""
