"""`formatbench.Loader`: a store's samples as batches of model input, prefetched by workers."""
