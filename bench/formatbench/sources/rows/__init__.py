"""Sources that store each sample as a row of named values, including the image.

A layout's module only converts its files to `parts.Part`s, which yield rows. `rows.RowListing` is the shared
listing over them, and `columns` identifies the image, the label and the boxes.
"""
